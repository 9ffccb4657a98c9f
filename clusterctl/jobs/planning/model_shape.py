"""Reads the sizes that the memory estimate needs from a model's config."""

from clusterctl.data.model_files import ModelReader, Unknown
from clusterctl.engines.memory import Shape


class ModelFiles(ModelReader):
    def shape(self) -> Shape:
        try:
            return Shape.of(self.config())
        except (ValueError, TypeError, ZeroDivisionError) as error:
            raise Unknown(f"its config.json is not a language model's: {error}") from None

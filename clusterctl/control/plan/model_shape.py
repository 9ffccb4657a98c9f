"""Reads the sizes that the memory estimate needs from a model's config and its chat template."""

from collections.abc import Callable
from dataclasses import dataclass

from clusterctl.common.config.job import Job
from clusterctl.common.config.limits import with_limits
from clusterctl.common.config.sources import ON_NODE
from clusterctl.common.config.train_job import USUAL_PROMPT, SamplingJob
from clusterctl.common.data.model_files import ModelReader, Unknown
from clusterctl.control.engines.memory.shape import Shape
from clusterctl.errors import BadRow, Error


class ModelFiles(ModelReader):
    """Reads from a model's files the sizes that the planner needs."""

    def shape(self) -> Shape:
        """Returns the model's dimensions from its config.json. Raises Unknown if they cannot be read."""
        try:
            return Shape.of(self.config())
        except (ValueError, TypeError, ZeroDivisionError) as error:
            raise Unknown(f"its config.json is not a language model's: {error}") from None

    def length(self, job: Job) -> int | None:
        """Returns the longest sequence, in tokens, of a built-in job that sets no limit on its responses.

        The limit then depends on the model's context and chat template. Returns None for any other job, and
        if the model's files cannot be read.
        """
        if not isinstance(job, SamplingJob) or not job.is_builtin:
            return None
        own_limit = job.agent.max_tokens if job.agent else job.rollout.max_new_tokens
        if own_limit:
            return None
        from clusterctl.common.data import prompts, tokenizer  # slow to import

        try:
            own = tokenizer.from_files(_WithoutVocabulary(self.source, self.folder, self.online))
            thinks = prompts.PromptBuilder(job.data, own, for_agent=bool(job.agent)).thinks
            limited = with_limits(job, own.context, thinks)
        except (Unknown, Error, BadRow):  # the check on the head says what is wrong
            return None
        if limited.agent:
            return limited.length
        prompt = job.data.max_prompt_tokens or min(USUAL_PROMPT, limited.data.max_prompt_tokens or 0)
        return prompt + limited.rollout.longest_response


class _WithoutVocabulary(ModelReader):
    """A reader of model files that skips tokenizer.json.

    That file is slow to fetch and to parse, and a chat template needs only the control tokens.
    """

    def read(self, name: str) -> bytes | None:
        return None if name == "tokenizer.json" else super().read(name)


@dataclass(frozen=True)
class ModelOnNodes(ModelFiles):
    """Reads the files of a model that is stored on the nodes (a `node:` path) from the head."""

    read_file: Callable[[str], bytes]

    def read(self, name: str) -> bytes | None:
        try:
            return self.read_file(f"{self.source.removeprefix(ON_NODE)}/{name}") or None
        except Error as error:
            raise Unknown(f"its {name} cannot be read on the head: {error}") from None

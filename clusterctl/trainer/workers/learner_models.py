"""The part of `Learner` that loads a model for each role, as the role's row says, and runs it."""

from typing import Any

import torch
from torch import Tensor, nn

from clusterctl.common.config.train_job import TrainJob
from clusterctl.trainer.model import attention, forward_pass, loading, lora, networks, quantization, zero
from clusterctl.trainer.model.kernels import linear_attention
from clusterctl.trainer.model.packing import Pack
from clusterctl.trainer.model.weights import PolicyWeights
from clusterctl.trainer.sampling import dtype_of
from clusterctl.trainer.workers.role_table import Head, Role, WeightSource, roles_named

# For each head, the module that wraps a language model and reads packs.
NETWORKS: dict[Head, type[nn.Module]] = {Head.LOGPROBS: networks.Policy, Head.SCALAR: networks.Critic}


def run_network(network: Any, head: Head, pack: Pack, temperature: float = 1.0) -> Tensor:
    """Returns a network's output for each sampled token of the pack: a log-prob, or a scalar."""
    if head is Head.LOGPROBS:
        return network(pack, temperature)[0]
    return network(pack)


class LearnerModels:
    """Holds one rank's models, by the names of their roles."""

    job: TrainJob
    device: torch.device
    trained: dict[str, zero.ZeroModel]
    frozen: dict[str, nn.Module]
    forward_passes: dict[str, forward_pass.ForwardPass]
    model: Any  # the sampled role's language model, as transformers has it
    weights: PolicyWeights  # that model's tensors, as they are exported

    def dtype(self) -> str:
        """Returns the name of the dtype that `train.precision` means on this rank's device."""
        return dtype_of(self.job)

    def torch_dtype(self) -> torch.dtype:
        return getattr(torch, self.dtype())

    def download(self, roles: list[str]) -> None:
        """Fetches the roles' weights, so that no rank later waits for another's download.

        The constructor has already fetched `model.path`.
        """
        paths = {role.weights(self.job).path for role in roles_named(roles)}
        for path in sorted(paths - {self.job.model.path}):
            loading.folder_of(path)

    def build(self, roles: list[str]) -> None:
        """Builds the models of these roles. The process group must exist."""
        for role in roles_named(roles):
            if role.trained:
                self._build_trained(role)
            elif not role.lora_host(self.job):
                self._build_frozen(role)

    def _build_trained(self, role: Role) -> None:
        model = self._load(role.weights(self.job))
        model = networks.make_trainable(model, self.job.train)
        self.forward_passes[role.name] = model.forward_pass
        if role.sampled:
            self.model = model
            self.weights = PolicyWeights(model)

        network = NETWORKS[role.head](model)
        del model  # a scalar head has no use for the language model's head, which can now be freed
        trained = zero.ZeroModel(network, self.job.train)
        probe = Pack.of([([0], [0, 0])]).to(self.device)
        trained.allocate_optimizer_state(run_network(trained.engine, role.head, probe))
        self.trained[role.name] = trained

    def _build_frozen(self, role: Role) -> None:
        network = NETWORKS[role.head](self._load(role.weights(self.job)))
        self.forward_passes[role.name] = network.forward_pass
        self.frozen[role.name] = zero.frozen(network, self.job.train)

    def _load(self, source: WeightSource) -> Any:
        """Loads a language model onto this rank's device. ZeRO-3 splits it as it loads."""
        dtype = self.torch_dtype()
        length = self.job.length
        # The choice is cached here, outside `zero.sharded_loading`, so that ZeRO-3 keeps its replica whole.
        forward_pass.choose(source.path, dtype, self.device, length)
        with zero.sharded_loading(self.job.train, dtype):
            return networks.load(source.path, dtype, self.device, length=length, quantized=source.quantized)

    def network_of(self, role: str) -> Any:
        """Returns the network of a role that has loaded its own."""
        if role in self.trained:
            return self.trained[role].engine
        return self.frozen[role]

    def unpacked_passes(self) -> list[forward_pass.ForwardPass]:
        """Returns the forward passes of this rank's models that cannot read packed sequences."""
        return [chosen_pass for chosen_pass in self.forward_passes.values() if not chosen_pass.packed]

    def describe(self) -> tuple[forward_pass.ForwardPass, list[str]]:
        """Returns how the sampled model's forward pass runs, and notes on that for the user."""
        chosen_pass = self.model.forward_pass
        headline = f"forward pass: {chosen_pass}"
        if chosen_pass.packed:
            kernels = " and ".join(sorted(attention.PackedAttention.kernels))
            headline += f", with {kernels}"

        notes = [headline, *linear_attention.describe(self.model)]
        if loading.is_multimodal(self.model.config):
            notes.append("only the model's text half is trained; the rest is saved unchanged")
        train = self.job.train
        if train.lora_rank and not train._lora_on_experts and lora.has_fused_experts(self.model):
            notes.append("LoRA leaves the routed experts and their routers unchanged")
        return chosen_pass, notes

    def adapter_config(self) -> Any:
        """Returns peft's configuration of the sampled model's LoRA adapter."""
        return self.model.peft_config[lora.ADAPTER]

    def base_checksums(self) -> dict[str, int]:
        """Returns a checksum of each of the sampled model's NF4 layers."""
        return quantization.checksums(self.model)

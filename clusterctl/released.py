"""The modules and names of release 0.1 that have moved. An import hook keeps them working."""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import find_spec, spec_from_file_location
from types import ModuleType
from typing import Any

# For each old module: its new path, if it has one, and then `old=new` for each renamed name.
# `module:name` is a name in another module, and `Class.old=new` is a method or a property.
MOVED = {
    "bridge.__main__": "Job=ExternalJob",
    "bridge.logs": "Row=LogRecord Samples=SampleWriter Metrics=MetricsWriter",
    "bridge.process": "Trainer=TrainerProcess",
    "cli.charts": "cli.views.charts",
    "cli.frame": "cli.views.watch_frame Room=LineLimits",
    "cli.live": "cli.views.live",
    "cli.report": "cli.views.report Entry=ReportedRun",
    "cli.show": "cli.views.tables runs=cli.views.run_tables:runs",
    "cluster.access": "courier=uploader",
    "cluster.kuberay": "convert.kuberay",
    "cluster.runtimes": "cluster.nodes locate=locate_runtimes provide=provide_runtimes",
    "cluster.site": "cluster.nodes Site=Nodes Nodes.survey=gather_facts",
    "cluster.tasks": "tasks",
    "cluster.waves": "cluster.start_limit Waves=StartLimiter",
    "config.job": "Devices=DeviceShare",
    "config.load": "Model=ModelT",
    "engines": "Engine=JobEngine",
    "engines.base": "Resources=Bundle",
    "engines.memory": "Usage=GpuMemory",
    "engines.native": "engines.external External=ExternalJob",
    "engines.openrlhf": "engines.openrlhf.flags",
    "engines.openrlhf_rules": "engines.openrlhf.rules",
    "engines.placement": "Outcome=PlacementResult",
    "engines.verl": "engines.verl.overrides",
    "engines.verl_rules": "engines.verl.rules",
    "jobs.api": "remote.ray_api",
    "jobs.causes": "runs.failures",
    "jobs.courier": "remote.uploads Courier=Uploader",
    "jobs.dashboard": "remote.dashboard",
    "jobs.draft": "jobs.load Draft=LoadedJob",
    "jobs.drawing": "jobs.planning.render",
    "jobs.fetch": "runs.fetch CHECKED_AT_ONCE=runs.download:CHECKED_AT_ONCE "
    "SLOWEST_DISK=runs.download:SLOWEST_DISK",
    "jobs.follow": "runs.follow",
    "jobs.live_survey": "jobs.planning.live_capacity",
    "jobs.logs": "runs.logs",
    "jobs.model_files": "data.model_files ModelFiles=jobs.planning.model_shape:ModelFiles",
    "jobs.pack": "Shipment=JobFiles Files=remote.job_package:Files our_code=remote.job_package:our_code "
    "archive=remote.job_package:archive MAX_BYTES=remote.job_package:MAX_BYTES "
    "TRAVELLING=remote.job_package:TRAVELLING",
    "jobs.plan": "jobs.planning.plan",
    "jobs.records": "runs.metrics Samples=SampleReader Metrics=MetricsReader Sample=SampleRecord",
    "jobs.runs": "runs.runs LOST=node.run_state:LOST ORPHANED=node.run_state:ORPHANED",
    "jobs.scripts": "convert.scripts",
    "jobs.scripts.convert": "convert.scripts.translate",
    "jobs.scripts.dialects": "engines.dialects",
    "jobs.scripts.from_openrlhf": "convert.scripts.from_openrlhf",
    "jobs.scripts.from_verl": "convert.scripts.from_verl",
    "jobs.scripts.imported": "convert.scripts.imported",
    "jobs.scripts.launch": "convert.scripts.launch",
    "jobs.scripts.planning": "convert.scripts.planning",
    "jobs.scripts.ray_train": "convert.scripts.ray_train",
    "jobs.scripts.shell": "convert.scripts.shell Command=ShellCommand",
    "jobs.scripts.words": "convert.scripts.words",
    "jobs.store": "runs.store",
    "jobs.submit": "order_for=run_spec",
    "jobs.survey": "jobs.planning.capacity Survey=ClusterCapacity NODE_LABEL=config.inventory:NODE_LABEL",
    "jobs.usage": "cluster.usage Usage=NodeUsage",
    "jobs.verdict": "jobs.planning.fit",
    "node.inbox": "Files=IncomingFiles",
    "node.supervisor": "PR_SET_CHILD_SUBREAPER=node.procs:PR_SET_CHILD_SUBREAPER",
    "playbook.commands": "remote.commands",
    "playbook.depot": "runtimes.downloads",
    "playbook.environment": "runtimes.environment Runtime=RuntimeSpec Found=FoundRuntimes "
    "provide=runtimes.provision:provide",
    "playbook.execute": "Order=ExecRequest",
    "playbook.hubs": "runtimes.hubs",
    "playbook.installer": "runtimes.installer level=sync_runtimes",
    "playbook.locks": "runtimes.locks Nodes=ProbedNodes",
    "playbook.packages": "Node=NodePlatform",
    "playbook.play": "Mark=StepStatus",
    "playbook.presets": "runtimes.presets wish=requirements",
    "playbook.resolver": "runtimes.resolver",
    "playbook.steps": "Outcome=StepResult",
    "rewards.function": "Lost=RewardProcessLost Worker=RewardProcess",
    "rewards.worker": "Unfit=InvalidFunction",
    "runner.boards": "runner.trackers",
    "runner.errand": "runner.file_request",
    "runner.events": "runner.tensorboard",
    "runner.mirror": "Folder=LocalFolder Remote=RemoteFolder",
    "runner.protocol": "runfolder.protocol",
    "runner.queue": "Resources=Amounts",
    "runner.scrub": "runfolder.redact",
    "runner.seat": "runner.command_actor Seat=CommandActor",
    "runner.tail": "runfolder.tail Row=Record",
    "trainer.actors": "trainer.workers.actors Site=Slots Lost=ActorLost Group=ActorGroup",
    "trainer.algorithms": "trainer.objectives.algorithms",
    "trainer.attention": "trainer.model.attention Packed=PackedAttention",
    "trainer.checkpoints": "Checkpoint=SavedCheckpoint",
    "trainer.cpu": "trainer.model.cpu",
    "trainer.data": "data.prompts",
    "trainer.hub": "data.hub",
    "trainer.learner": "trainer.compat Learner=ReleasedLearner Update=trainer.workers.learner:UpdateResult "
    "CRITIC=trainer.workers.learner:CRITIC WEIGHTS=trainer.workers.learner:WEIGHTS",
    "trainer.logprobs": "trainer.model.logprobs Head=LogprobHead",
    "trainer.loop": "Run=trainer.compat:ReleasedRun Trainer.begin=restore Trainer.finish=train "
    "Trainer.improve=step",
    "trainer.models": "trainer.model.networks folder_of=trainer.model.loading:folder_of "
    "lora_layers=trainer.model.lora:layers without_lora=trainer.model.lora:disabled "
    "MAX_PACKING_ERROR=trainer.compat:MAX_PACKING_ERROR",
    "trainer.packing": "trainer.model.packing Plan=Schedule",
    "trainer.ppo": "trainer.objectives.ppo Step=trainer.compat:ReleasedStep",
    "trainer.records": "runfolder.records Warnings=trainer.warnings:Warnings "
    "EARLY_STEPS=trainer.warnings:EARLY_STEPS",
    "trainer.rendezvous": "trainer.workers.rendezvous",
    "trainer.rollout": "trainer.rollout.batch Rollout=trainer.compat:ReleasedRollout",
    "trainer.rows": "data.rows",
    "trainer.sampling": "Weights=SendableWeights",
    "trainer.sampling.transformers": "Engine=TransformersEngine",
    "trainer.sampling.vllm": "Engine=VllmEngine",
    "trainer.sampling.vllm_transfer": "Client=TransferClient",
    "trainer.sampling.vllm_worker": "Extension=WorkerExtension",
    "trainer.stream": "trainer.tensor_stream Decoder=TensorDecoder",
    "trainer.tables": "data.tables",
    "trainer.task": "trainer.rollout.prompt_set Task=PromptSet",
    "trainer.team": "trainer.workers.roles Team=trainer.compat:ReleasedTeam Workers.rest=sleep_engines "
    "RewardModel=trainer.workers.reward_model:RewardModel "
    "RemoteScorer=trainer.workers.reward_model:RemoteScorer",
    "trainer.weights": "trainer.model.weights",
    "trainer.zero": "trainer.model.zero Trained=ZeroModel",
}
_PATHS = {old: "".join(word for word in row.split() if "=" not in word) or old for old, row in MOVED.items()}
_RENAMES: dict[str, dict[str, str]] = {}  # by today's module
for _old, _row in MOVED.items():
    _RENAMES.setdefault(_PATHS[_old], {}).update(
        word.partition("=")[::2] for word in _row.split() if "=" in word
    )


def _import(path: str) -> ModuleType:
    return import_module(f"clusterctl.{path}")


class _WithOldNames(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        path = self.name.removeprefix("clusterctl.")
        renames = _RENAMES.get(path, {})

        def old_name(name: str) -> Any:
            if name in renames:
                home, _, new = renames[name].rpartition(":")
                return getattr(_import(home or path), new)
            became_package = _PATHS.get(path, path) != path
            if became_package and not name.startswith("_") and not find_spec(f"{self.name}.{name}"):
                return getattr(_import(_PATHS[path]), name)
            raise AttributeError(f"module {self.name!r} has no attribute {name!r}")

        vars(module)["__getattr__"] = old_name
        for old, new in renames.items():
            if owner := vars(module).get(old.rpartition(".")[0]):
                setattr(owner, old.rpartition(".")[2], getattr(owner, new))


class _Alias(SourceFileLoader):
    """Makes an old path the same module as the new one. `python -m` runs the new file."""

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[self.name] = _import(_PATHS[self.name.removeprefix("clusterctl.")])
        if self.name == "clusterctl.trainer.attention":  # importing it made its NAME known to transformers
            sys.modules[self.name].register()


class Finder:
    def find_spec(self, name: str, folders: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        package, _, path = name.partition(".")
        if package != "clusterctl" or not (path in _PATHS or _RENAMES.get(path)):
            return None
        moved = not f"{_PATHS.get(path, path)}.".startswith(f"{path}.")
        spec = find_spec(f"clusterctl.{_PATHS[path]}") if moved else PathFinder.find_spec(name, folders)
        if not spec or not spec.origin or not isinstance(spec.loader, SourceFileLoader):
            return None
        loader = (_Alias if moved else _WithOldNames)(name, spec.origin)
        return spec_from_file_location(name, spec.origin, loader=loader)

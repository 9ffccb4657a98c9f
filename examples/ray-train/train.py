"""Fine-tunes a causal language model with Ray Train and DeepSpeed's ZeRO-2.

The workers are those of the job's [needs]. Checkpoints go to the run folder, and so does metrics.jsonl,
from which clusterctl draws the live view and writes TensorBoard's files.
"""

import argparse
import json
import os
import tempfile
from pathlib import Path

import ray.train
from ray.train import Checkpoint, CheckpointConfig, FailureConfig, RunConfig, ScalingConfig
from ray.train.torch import TorchConfig, TorchTrainer


def make_engine(args: argparse.Namespace):
    os.environ["DS_ACCELERATOR"] = "cuda" if args.use_gpu else "cpu"  # read on import
    import deepspeed
    import torch
    import transformers

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # for CPUs; it assumes a single host
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    config = {
        "train_micro_batch_size_per_gpu": args.batch,
        "zero_optimization": {"stage": 2, "reduce_bucket_size": 25e6, "allgather_bucket_size": 25e6},
        "bf16": {"enabled": args.use_gpu},
        "gradient_clipping": 1.0,
    }
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr)
    return deepspeed.initialize(model=model.train(), optimizer=optimizer, config=config)[0]


def read_texts(args: argparse.Namespace) -> list[str]:
    if args.data.endswith(".jsonl"):
        rows = map(json.loads, Path(args.data).read_text(encoding="utf-8").splitlines())
    else:
        import datasets

        rows = datasets.load_dataset(args.data, args.subset, split="train")
    return ["\n".join(row[column] for column in args.columns) for row in rows]


def train_on_worker(settings: dict) -> None:
    import torch
    import transformers

    args, context = argparse.Namespace(**settings), ray.train.get_context()
    rank, ranks = context.get_world_rank(), context.get_world_size()
    engine, texts = make_engine(args), read_texts(args)
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    done, losses = 0, []
    if checkpoint := ray.train.get_checkpoint():
        with checkpoint.as_directory() as folder:
            done = engine.load_checkpoint(folder, tag="state")[1]["step"]
        print(f"rank {rank} goes on from step {done}")
    metrics = Path(args.run_dir, "metrics.jsonl")
    if rank == 0 and metrics.exists():
        metrics.write_text("".join(metrics.read_text().splitlines(keepends=True)[:done]))

    for step in range(done + 1, args.steps + 1):
        # The batch follows from the step, so a restart needs no other record of its place in the data.
        picks = torch.randint(len(texts), (ranks, args.batch), generator=torch.Generator().manual_seed(step))
        options = {"padding": True, "truncation": True, "max_length": args.max_tokens, "return_tensors": "pt"}
        batch = tokenizer([texts[index] for index in picks[rank]], **options).to(engine.device)
        labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
        loss = engine(input_ids=batch.input_ids, attention_mask=batch.attention_mask, labels=labels).loss
        engine.backward(loss)
        engine.step()
        torch.distributed.all_reduce(total := loss.detach().float())
        losses.append(total.item() / ranks)
        if rank == 0:
            with metrics.open("a") as file:
                print(json.dumps({"step": step, "steps": args.steps, "loss": losses[-1]}), file=file)
        if step % args.save_every == 0 or step == args.steps:
            with tempfile.TemporaryDirectory() as folder:  # every rank saves its shard, and must report
                engine.save_checkpoint(folder, tag="state", client_state={"step": step}, save_latest=False)
                report = {"step": step, "loss": sum(losses) / len(losses)}
                ray.train.report(report, Checkpoint.from_directory(folder), f"step-{step}")
            losses.clear()
    if rank == 0:
        engine.module.save_pretrained(Path(args.run_dir, "model"))
        tokenizer.save_pretrained(Path(args.run_dir, "model"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--data", required=True, help="a .jsonl file, or a data set on the hub")
    parser.add_argument("--subset")
    parser.add_argument("--columns", nargs="+", default=["text"], help="joined into one text")
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--batch", type=int, default=8, help="for each worker")
    parser.add_argument("--max-tokens", type=int, default=512)
    parser.add_argument("--lr", type=float, default=1e-5)
    parser.add_argument("--save-every", type=int, default=100)
    parser.add_argument("--max-failures", type=int, default=3)
    args = parser.parse_args()

    run_dir = os.environ["CLUSTERCTL_RUN_DIR"]
    needs = json.loads(Path(run_dir, "job.json").read_bytes())["job"]["needs"]
    use_gpu = needs["gpus"] > 0
    each = {"CPU": needs["cpus"]} | ({"GPU": needs["gpus"]} if use_gpu else {})
    best = CheckpointConfig(num_to_keep=3, checkpoint_score_attribute="loss", checkpoint_score_order="min")
    result = TorchTrainer(
        train_on_worker,
        train_loop_config=vars(args) | {"run_dir": run_dir, "use_gpu": use_gpu},
        torch_config=TorchConfig(backend="nccl" if use_gpu else "gloo"),
        scaling_config=ScalingConfig(
            num_workers=needs["workers"], use_gpu=use_gpu, resources_per_worker=each
        ),
        run_config=RunConfig(
            name="checkpoints",  # the same name goes on from the same run
            storage_path=run_dir,
            checkpoint_config=best,
            failure_config=FailureConfig(max_failures=args.max_failures),
        ),
    ).fit()
    for checkpoint, metrics in result.best_checkpoints:
        print(f"loss {metrics['loss']:.4f}: {checkpoint.path}")


if __name__ == "__main__":
    main()

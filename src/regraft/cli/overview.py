"""The text of `regraft --help`: the commands, grouped by the step they serve, each with a summary and an example."""

from typing import NamedTuple


class About(NamedTuple):
    summary: str
    example: str  # The example's arguments, without `regraft COMMAND`.


_PAIR = "--base Qwen/Qwen3-8B-Base --instruct Qwen/Qwen3-8B"
STEPS = {
    "prepare": {
        "init": About("write a config that fits your documents, data or run", "documents --out regraft.yaml"),
        "data": About("show what the trainer will see: files, tokens, samples", "regraft.yaml --show 2"),
        "plan": About("estimate the whole job's memory, disk, hours and cost", "regraft.yaml --gpus 8xH100"),
        "preflight": About("check a run on this machine, and report all findings", "regraft.yaml"),
        "synthesize": About("write a run's texts, questions and replay", "regraft.yaml --dry-run"),
    },
    "train": {
        "run": About("preflight, train, and graft each checkpoint", "regraft.yaml --set train.args.max_steps=100"),
        "train": About("train without grafting; unknown flags go to the trainer", "regraft.yaml --gpu-ids 0,1"),
    },
    "graft": {
        "merge": About("graft every checkpoint under ROOT", f"runs/mine --watch {_PAIR}"),
        "graft": About("graft one checkpoint, or the mean of several", f"runs/mine/checkpoint-600 --out chat {_PAIR}"),
        "tune": About("search ROOT for its best blend, and write it to ROOT/tuned", "runs/mine --minutes 20"),
        "extract": About("store a residual, with the instruct model's chat settings", f"--out residual {_PAIR}"),
    },
    "judge": {
        "chat": About("talk to a model, or to several side by side", "runs/mine -p 'Who runs the ferry?'"),
        "evaluate": About("score models on text and on instructions", "runs/mine/best --domain held-out.jsonl"),
        "report": About("write ROOT/report.html: scores, plots and replies", "runs/mine"),
    },
    "serve": {
        "export": About("write GGUF for Ollama, or an adapter for vLLM", "runs/mine --out model.gguf --quantize Q8_0"),
    },
    "look after a run": {
        "status": About("show each checkpoint's state and size, and why it is kept", "runs/mine"),
        "verify": About("read an output back, and compare it with its manifest", "runs/mine/best"),
        "clean": About("delete what the retention policy allows deleting", "runs/mine --dry-run"),
        "ungraft": About("write a cleaned-up checkpoint's weights back", "runs/mine/checkpoint-600 --out weights"),
        "restore": About("fetch a whole run from its backup", "s3://bucket/run-backup runs/mine"),
    },
    "with Prefect": {
        "up": About("start a server with its UI, a worker and the deployments", "--port 4200"),
        "schedule": About("merge ROOT on a schedule, on the server of `regraft up`", "runs/mine --cron '0 2 * * *'"),
    },
}
COMMANDS = {name: about for step in STEPS.values() for name, about in step.items()}
_EXIT = "Exit status: 0 done, 1 something failed, 2 wrong usage or config, 3 unfinished."


def description() -> str:
    lines = [
        "Teach a base model your documents, and graft onto each checkpoint what makes it",
        "chat: the instruct model's weights minus the base's. ROOT is a run's folder.",
    ]
    for step, commands in STEPS.items():
        lines += ["", f"{step}:", *(f"  {name:12}{about.summary}" for name, about in commands.items())]
    return "\n".join(lines)


def epilog(command: str | None = None) -> str:
    if command is None:
        return f"{_EXIT}\n`regraft COMMAND --help` shows a command's flags, and an example."
    return f"{_EXIT}\n\nexample:\n  regraft {command} {COMMANDS[command].example}"

"""Loads a model to run: from a folder, from a GGUF file, or from a graft's plan without writing the graft."""

import gc
import io
import tempfile
from contextlib import redirect_stderr
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

from regraft.checkpoints.layouts.model_files import ADAPTER_CONFIG, SETTINGS_FILES
from regraft.checkpoints.text_model import auto_class
from regraft.checkpoints.weights.compute import Computer, choose_kernel
from regraft.checkpoints.weights.recipe import verbatim
from regraft.core.errors import InputError, TransientError, UsageError
from regraft.core.formatting import few
from regraft.core.hardware.cpu import keep_freed_memory
from regraft.core.storage import copy_synced
from regraft.data.tokenizer import chat_tokenizer, load_tokenizer
from regraft.graft.lora import adapted_base
from regraft.graft.manifest import Report
from regraft.graft.options import GraftOptions
from regraft.graft.plan import Plan
from regraft.graft.sources import Source
from regraft.graft.undo.cleaned import Cleaned
from regraft.graft.undo.ungraft import plan_ungraft
from regraft.inference.devices import SEVERAL_GPUS, dtype_on


@dataclass(frozen=True)
class Candidate:
    """A loaded model, with its tokenizer."""

    name: str
    model: Any
    tokenizer: Any  # If it has no chat template, its attribute `borrowed` is a tokenizer that has one.

    @property
    def chat_tokenizer(self) -> Any:
        return chat_tokenizer(self.tokenizer)

    @property
    def stop_ids(self) -> list[int]:
        """The tokens that end a reply."""
        own = self.model.generation_config.eos_token_id
        return sorted({*(own if isinstance(own, list) else [own]), self.chat_tokenizer.eos_token_id} - {None})


@dataclass(frozen=True)
class Loader:
    """Loads models onto one device, in one dtype."""

    device: str
    trust_remote_code: bool = False
    dtype: str | None = None  # Left out: the device's usual one.

    def from_folder(self, folder: Path, template_from: Path | None = None) -> Candidate:
        return Candidate(str(folder), self._model(folder, str(folder), None), load_tokenizer(folder, template_from))

    def from_gguf(self, file: Path, graft: Path | None = None) -> Candidate:
        """Loads a GGUF file's weights into transformers.

        If the `graft` that the file was made from is given, its config and tokenizer are used, so that only the
        rounding differs.
        """
        self._make_ready()
        options: dict[str, Any] = {"gguf_file": file.name}
        try:
            with redirect_stderr(io.StringIO()):  # The GGUF loader has a progress bar of its own.
                config = transformers.AutoConfig.from_pretrained(graft or file.parent, **({} if graft else options))
                model, loading = transformers.AutoModelForCausalLM.from_pretrained(
                    file.parent, config=config, **self._options(), **options
                )
            words = (
                load_tokenizer(graft, None)
                if graft
                else transformers.AutoTokenizer.from_pretrained(file.parent, **options)
            )
        except Exception as error:  # Each architecture fails in its own way.
            cause = next(iter(str(error).splitlines()), repr(error))
            raise InputError(f"{file}: transformers cannot load it ({cause}).") from None
        if missing := sorted(loading["missing_keys"]):
            raise InputError(f"{file}: transformers does not find {few(missing)} in it.")
        return Candidate(str(file), self._placed(model), words)

    def from_source(self, source: Source, template_from: Path | None = None) -> Candidate:
        """Loads a model, an adapter or a checkpoint of any layout. One that was cleaned up is rebuilt in memory."""
        if isinstance(source, Cleaned) and not source.is_kept_whole:
            return self.from_plan(plan_ungraft(source), template_from)
        weights, folder, base = source.weights(), source.settings, source.adapters_base()
        is_merged = (folder / ADAPTER_CONFIG).is_file() and not base
        # transformers cannot read these folders as they are, so their tensors are passed to it.
        if base or ((is_merged or folder != source.folder) and source.model_config()):
            whole = adapted_base(source, base) if base else weights.tensors
            tensors = [verbatim(name, tensor) for name, tensor in whole.items()]
            paths = (top / name for top in (base.settings if base else folder, folder) for name in SETTINGS_FILES)
            files = {path.name: path for path in paths if path.is_file() and path.name != ADAPTER_CONFIG}
            inputs = {"checkpoint": source.record()}
            plan = Plan("checkpoint", {}, inputs, GraftOptions(), tensors, {}, Report(), copied=files)
            return self.from_plan(plan, template_from)
        return self.from_folder(source.folder, template_from)

    def from_plan(self, plan: Plan, template_from: Path | None = None) -> Candidate:
        """Loads the graft or other model that `plan` describes into memory, with the values it would have on disk."""
        computer, state, name = Computer(choose_kernel(None)), {}, plan.inputs["checkpoint"].location
        for tensor in plan.tensors:
            values = torch.empty(tensor.size // tensor.dtype.size, dtype=getattr(torch, tensor.dtype.torch_name))
            computer.fill(tensor, 0, values.view(torch.uint8).numpy().data)
            state[tensor.name] = values.reshape(tensor.shape)
        with tempfile.TemporaryDirectory() as folder:
            for file, content in (plan.copied | plan.side_files).items():
                Path(folder, file).parent.mkdir(exist_ok=True)
                copy_synced(content, Path(folder, file))
            return Candidate(name, self._model(Path(folder), name, state), load_tokenizer(Path(folder), template_from))

    def _model(self, folder: Path, name: str, state: dict[str, torch.Tensor] | None) -> Any:
        self._make_ready()
        trust = {"trust_remote_code": self.trust_remote_code}
        options = self._options()
        try:
            config = transformers.AutoConfig.from_pretrained(folder, **trust)
            if state is None:
                model, loading = auto_class(config).from_pretrained(folder, **options, **trust)
            else:
                with torch.device("meta"):
                    empty = auto_class(config).from_config(config, **trust)
                model, loading = type(empty).from_pretrained(None, config=empty.config, state_dict=state, **options)
                if (folder / "generation_config.json").exists():
                    model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
        except Exception as error:  # Each architecture and file format fails in its own way.
            cause = next(iter(str(error).splitlines()), repr(error))
            raise InputError(f"{name}: transformers cannot load it as a causal language model ({cause}).") from None
        if missing := sorted(loading["missing_keys"]):
            raise InputError(f"{name}: lacks {few(missing)}, so its scores would be those of random weights.")
        return self._placed(model)

    def _make_ready(self) -> None:
        transformers.logging.disable_progress_bar()
        transformers.logging.set_verbosity_error()
        if self.device == "cpu":
            keep_freed_memory()
        else:
            gc.collect()  # A model has cycles, so the last one may still hold the GPU's memory.
            torch.cuda.empty_cache()
            # cuDNN's attention builds a plan for each new shape, and each token of a reply makes a new shape.
            torch.backends.cuda.enable_cudnn_sdp(False)

    def _options(self) -> dict[str, Any]:
        spread = {"device_map": "auto"} if self.device == SEVERAL_GPUS else {}
        return {"dtype": getattr(torch, self.dtype or dtype_on(self.device)), "output_loading_info": True, **spread}

    def _placed(self, model: Any) -> Any:
        try:
            return (model if self.device == SEVERAL_GPUS else model.to(self.device)).eval()
        except torch.OutOfMemoryError:
            raise TransientError(f"the model does not fit on {self.device}. Is something else using it?") from None
        except (RuntimeError, AssertionError) as error:
            raise UsageError(
                f"torch cannot use the device {self.device!r} ({error}). Set evaluate.device, or --device."
            ) from None

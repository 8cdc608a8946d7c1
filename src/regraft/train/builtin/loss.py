"""Computes a language model's loss a few hundred tokens at a time, and only for the tokens that have a label.

A model's own loss holds the logits of the whole batch, three times over. With a vocabulary of 150,000, that is more
than all other activations together.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from regraft.data.rows import IGNORED
from regraft.train.estimates.workload import LOGITS_AT_ONCE


@dataclass(frozen=True)
class _Finish:
    """What a model does to its head's output to get the logits: Cohere and Granite scale it, and Gemma 2 caps it."""

    scale: float
    cap: float | None

    @classmethod
    def of(cls, config: Any) -> "_Finish":
        scale = (getattr(config, "logit_scale", None) or 1.0) / (getattr(config, "logits_scaling", None) or 1.0)
        return cls(scale, getattr(config, "final_logit_softcapping", None))

    def in_place(self, logits: Any) -> Any:
        if self.scale != 1:
            logits.mul_(self.scale)
        return logits.div_(self.cap).tanh_().mul_(self.cap) if self.cap else logits


class _HeadAndLoss(torch.autograd.Function):
    """The head and the summed cross-entropy as one operation.

    The forward pass computes the gradients too, while it has each chunk's logits. So no logit is kept, and none is
    computed twice.
    """

    @staticmethod
    def forward(context: Any, hidden: Any, weight: Any, labels: Any, finish: _Finish, with_gradients: bool) -> Any:
        device = hidden.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
        of_hidden = torch.empty_like(hidden) if with_gradients and hidden.requires_grad else None
        of_weight = torch.zeros_like(weight) if with_gradients and weight.requires_grad else None
        matrix, total = weight.to(dtype), hidden.new_zeros((), dtype=torch.float32)
        size = max(LOGITS_AT_ONCE // len(weight), 1)
        with torch.autocast(device, enabled=False):
            for start in range(0, len(labels), size):
                rows, wanted = hidden[start : start + size].to(dtype), labels[start : start + size, None]
                loss, of_logits = _loss_and_gradient(rows @ matrix.T, wanted, finish)
                total += loss
                if of_hidden is not None:
                    of_hidden[start : start + size] = of_logits @ matrix
                if of_weight is not None and of_weight.dtype == dtype:
                    of_weight.addmm_(of_logits.T, rows)
                elif of_weight is not None:
                    of_weight += of_logits.T @ rows
                del of_logits
        context.gradients = of_hidden, of_weight
        return total

    @staticmethod
    def backward(context: Any, *of_total: Any) -> Any:
        gradients, context.gradients = context.gradients, None
        return *(None if gradient is None else gradient.mul_(of_total[0]) for gradient in gradients), None, None, None


def _loss_and_gradient(products: Any, wanted: Any, finish: _Finish) -> tuple[Any, Any]:
    """Returns a chunk's summed loss, and that sum's gradient by the head's output `products`, which it overwrites."""
    logits = finish.in_place(products)
    slope = 1 - (logits / finish.cap).square() if finish.cap else None
    values = logits.float()
    values -= values.amax(1, keepdim=True)
    of_wanted = values.gather(1, wanted)
    sums = values.exp_().sum(1, keepdim=True)
    values.div_(sums).scatter_add_(1, wanted, -torch.ones_like(sums))
    gradient = products.copy_(values)
    if finish.scale != 1:
        gradient *= finish.scale
    return (sums.log() - of_wanted).sum(), gradient if slope is None else gradient.mul_(slope)


class ChunkedLoss:
    """Replaces a model's loss inside the model's own forward pass.

    So DDP, ZeRO and autocast see the loss as they would see the model's, and a mixture of experts still adds its own.
    """

    def __init__(self, model: Any) -> None:
        self._model = model.get_base_model() if hasattr(model, "peft_config") else model
        self._head = self._model.get_output_embeddings()
        self._finish = _Finish.of(self._model.config.get_text_config())

    def is_the_models_own(self, run_model: Callable[[], object]) -> bool:
        """True if this class would compute the same loss as the model. `run_model` runs the model, with labels.

        That is so if the head is one matrix, and the logits that reach the model's loss are the ones expected here.
        """
        if type(self._head) is not torch.nn.Linear or self._head.bias is not None:
            return False
        own, expected, agrees = self._model.loss_function, list[Any](), list[bool]()

        def note_output(head: Any, inputs: Any, output: Any) -> None:
            expected.append(self._finish.in_place(output.clone()).float())

        def compare(logits: Any, *arguments: Any, **options: Any) -> Any:
            is_alike = len(expected) == 1 and expected[0].shape == logits.shape
            agrees.append(is_alike and torch.allclose(expected[0], logits.float(), rtol=1e-2, atol=1e-6))
            return own(logits, *arguments, **options)

        with self._head.register_forward_hook(note_output), self._with_loss(compare), torch.no_grad():
            run_model()
        return agrees == [True]

    @contextmanager
    def of(self, labels: Any) -> Iterator[None]:
        """Makes the model compute the loss for these labels in chunks, while the `with` block runs."""
        following = torch.nn.functional.pad(labels[:, 1:], (0, 1), value=IGNORED).flatten()
        places = (following != IGNORED).nonzero()[:, 0]
        wanted, hidden = following[places], list[Any]()

        def take_input(head: Any, inputs: tuple[Any, ...]) -> Any:
            hidden.append(inputs[0])
            return inputs[0][:, :1].detach()  # The head still runs, so it gets one token.

        def loss(*_: Any, num_items_in_batch: Any = None, **__: Any) -> Any:
            rows = hidden.pop().flatten(0, 1)[places]
            total = _HeadAndLoss.apply(rows, self._head.weight, wanted, self._finish, torch.is_grad_enabled())  # type: ignore[no-untyped-call]
            return total / (len(places) if num_items_in_batch is None else num_items_in_batch)

        with self._head.register_forward_pre_hook(take_input), self._with_loss(loss):
            yield

    @contextmanager
    def _with_loss(self, function: Callable[..., Any]) -> Iterator[None]:
        own, self._model.loss_function = self._model.loss_function, function
        try:
            yield
        finally:
            self._model.loss_function = own

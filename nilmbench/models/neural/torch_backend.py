"""The PyTorch implementation of `TrainableNetwork`. It uses a GPU if one is assigned to the trial."""

import copy
import os
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch.nn import functional

from nilmbench.models.training_config import Params


def set_torch_seed(seed: int) -> None:
    """Seed PyTorch, make cuDNN deterministic, and apply the trial's thread limit."""
    torch.manual_seed(seed)
    torch.set_num_threads(int(os.environ.get("OMP_NUM_THREADS", torch.get_num_threads())))
    torch.backends.cudnn.deterministic = True


def _compute_loss(loss_name: str, y_pred: torch.Tensor, y_true: torch.Tensor) -> torch.Tensor:
    """For classes and states, `y_pred` holds logits, by PyTorch's convention."""
    if loss_name == "classes":
        return functional.cross_entropy(y_pred, y_true.long())
    if loss_name == "states":
        return functional.binary_cross_entropy_with_logits(y_pred, y_true)
    y_true = torch.where(y_true.isnan(), y_pred.detach(), y_true)
    if loss_name == "mse":
        return functional.mse_loss(y_pred, y_true)
    return functional.l1_loss(y_pred, y_true)


class TorchNetwork:
    """The `module` that `factory(**arguments)` returned. It is saved as the factory, the arguments and the weights."""

    ON_THRESHOLD = 0.0

    def __init__(self, module: torch.nn.Module, factory: Callable[..., object], arguments: Params) -> None:
        self.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self.module = module.to(self.device)
        self.factory = factory
        self.arguments = arguments

    def configure_training(self, loss_name: str, learning_rate: float) -> None:
        self.loss_name = loss_name
        self.optimizer = torch.optim.Adam(self.module.parameters(), learning_rate)

    def _iter_losses(self, inputs: np.ndarray, targets: np.ndarray) -> Iterator[torch.Tensor]:
        input_batches = torch.from_numpy(inputs).to(self.device)
        target_batches = torch.from_numpy(targets).to(self.device)
        for batch, y_true in zip(input_batches, target_batches, strict=True):
            yield _compute_loss(self.loss_name, self.module(batch), y_true)

    def train_batches(self, inputs: np.ndarray, targets: np.ndarray) -> float:
        self.module.train()
        total_loss = torch.zeros((), device=self.device)
        for loss in self._iter_losses(inputs, targets):
            self.optimizer.zero_grad()
            loss.backward()
            self.optimizer.step()
            total_loss += loss.detach()
        return float(total_loss) / len(inputs)

    @torch.no_grad()
    def evaluate_batches(self, inputs: np.ndarray, targets: np.ndarray) -> float:
        self.module.eval()
        return float(sum(self._iter_losses(inputs, targets))) / len(inputs)

    def copy_weights(self) -> object:
        return copy.deepcopy(self.module.state_dict())

    def finish_training(self, weights: object) -> None:
        self.module.load_state_dict(weights)
        del self.optimizer

    @torch.no_grad()
    def __call__(self, inputs: np.ndarray) -> np.ndarray:
        outputs = self.module.eval()(torch.from_numpy(inputs).to(self.device))
        if not isinstance(outputs, torch.Tensor):
            raise ValueError(f"The network returns a {type(outputs).__name__}; expected one tensor.")
        return outputs.cpu().numpy()

    def get_output_shape(self, input_shape: tuple[int, ...]) -> tuple[int, ...]:
        return self(np.zeros((2, *input_shape), np.float32)).shape[1:]

    def __getstate__(self) -> Params:
        weights = {name: tensor.cpu().numpy() for name, tensor in self.module.state_dict().items()}
        return {"factory": self.factory, "arguments": self.arguments, "weights": weights}

    def __setstate__(self, state: Params) -> None:
        TorchNetwork.__init__(self, state["factory"](**state["arguments"]), state["factory"], state["arguments"])
        self.module.load_state_dict({name: torch.tensor(array) for name, array in state["weights"].items()})

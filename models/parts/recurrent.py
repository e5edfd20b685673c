"""A bidirectional recurrent layer in fixed shapes."""

import torch
from torch import Tensor, nn


class BidirectionalRnn(nn.Module):
    """A bidirectional GRU or LSTM that reverses each caption within its length.

    The direct form is `bidirectional=True` on a `PackedSequence`, which needs the lengths on the
    host.
    """

    def __init__(
        self, rnn_class: type[nn.GRU] | type[nn.LSTM], input_width: int, width: int
    ) -> None:
        super().__init__()
        self.forwards = rnn_class(input_width, width, batch_first=True)
        self.backwards = rnn_class(input_width, width, batch_first=True)

    def forward(self, x: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Return each direction's states [B, L, width]. Padding affects no valid position."""
        positions = torch.arange(x.shape[1], device=x.device)
        reversed_positions = torch.where(
            positions < lengths[:, None], lengths[:, None] - 1 - positions, positions
        )
        with torch.autocast("cpu", enabled=False):  # most CPUs have no bf16 recurrence
            forward_states, _ = self.forwards(x)
            backward_states, _ = self.backwards(x.take_along_dim(reversed_positions[:, :, None], 1))
        return forward_states, backward_states.take_along_dim(reversed_positions[:, :, None], 1)

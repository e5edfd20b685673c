"""The condition under which a fused path may read a module's weights instead of calling it."""

from torch import nn

from harness.utils.private_apis import has_hooks


def is_unmodified(module: nn.Module, expected_type: type[nn.Module]) -> bool:
    """Return whether calling `module` runs `expected_type.forward` and nothing else.

    A parametrized module qualifies, because reading its weight applies the parametrization.
    Process-wide hooks are not considered: profilers use them, and must measure the fused path.
    """
    return (
        type(module).forward is expected_type.forward
        and "forward" not in module.__dict__
        and not has_hooks(module)
    )

"""Another library's modules, with their parameters declared and loaded as ours are."""

from torch import Tensor, nn

from polystage.models.layers.encoder import Linear
from polystage.models.scope import Scope


class _Product(nn.Module):
    """Stands in for a linear layer, so that it has the platform's kernels and can be quantised."""

    def __init__(self, scope: Scope, name: str, layer: nn.Linear) -> None:
        super().__init__()
        self._linear = Linear(scope, {name: layer.out_features}, layer.in_features, bias=layer.bias is not None)
        self.weight = self._linear.weight

    def forward(self, x: Tensor) -> Tensor:
        return self._linear(x.flatten(0, -2)).unflatten(0, x.shape[:-1])


def adopt(module: nn.Module, scope: Scope) -> None:
    """Give a module that was built on the meta device the checkpoint's tensors of the same names."""
    module.eval()
    for name, parameter in list(module.named_parameters(recurse=False)):
        delattr(module, name)
        setattr(module, name, scope.tensor(name, *parameter.shape))
    if isinstance(module, nn.Conv3d) and (module.padding, module.dilation, module.groups) == ((0,) * 3, (1,) * 3, 1):
        scope.uses("convolve")
        convolve, stride = scope.site.kernels.convolve, module.stride
        vars(module)["_conv_forward"] = lambda x, weight, bias: convolve(x, weight, bias, stride)
    for name, child in list(module.named_children()):
        if isinstance(child, nn.Linear):
            setattr(module, name, _Product(scope, name, child))
        else:
            adopt(child, scope / name)

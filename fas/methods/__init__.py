"""One file a method. `register_method` adds one from outside the package; see docs/extending.md."""

from fas.errors import FasError
from fas.methods.combined import CombinedModel
from fas.methods.s_adapter import SAdapterModel
from fas.methods.s_cptl import SCptlModel
from fas.models.base import Batch, Model
from fas.settings import methods as table

__all__ = ["Batch", "CombinedModel", "Model", "SAdapterModel", "SCptlModel", "register_method"]


def register_method(name: str, cls: type[Model]) -> None:
    """Makes `method=name` mean `cls` in this process. A later call replaces it, as a notebook's cell would."""
    if not isinstance(name, str) or not name:
        raise FasError(f"a method's name must be text, not {name!r}")
    if name in table.BUILT_IN:
        raise FasError(f"method {name!r} is built in. Choose another name")
    if not (isinstance(cls, type) and issubclass(cls, Model)):
        raise FasError(f"method {name!r} must be a subclass of fas.methods.Model, not {cls!r}")
    table.registered[name] = cls

"""Ways to get from a network and data to a posterior. Each works with no arguments."""

from dubito.core.method import Method
from dubito.methods import continual as continual
from dubito.methods import dropout, ensembles, laplace, sampling, variational
from dubito.methods.dropout import *  # noqa: F403
from dubito.methods.ensembles import *  # noqa: F403
from dubito.methods.laplace import *  # noqa: F403
from dubito.methods.map import MAP
from dubito.methods.sampling import *  # noqa: F403
from dubito.methods.variational import *  # noqa: F403

__all__ = ["MAP", "Method"]
__all__ += dropout.__all__
__all__ += ensembles.__all__
__all__ += laplace.__all__
__all__ += sampling.__all__
__all__ += variational.__all__

from . import tree as tree
from .equation import apply_map as apply_map
from .equation import solve_backward as solve_backward
from .iteration import iterate as iterate
from .linear import predict_linear as predict_linear
from .linear import wiener as wiener

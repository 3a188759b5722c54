from .equation import apply_map as apply_map
from .equation import solve_backward as solve_backward
from .iteration import iterate as iterate

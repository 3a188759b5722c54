from . import gpt as gpt
from . import plots as plots
from . import probes as probes

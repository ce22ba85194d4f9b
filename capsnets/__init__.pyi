from . import evaluation as evaluation
from . import explain as explain
from . import layers as layers
from . import models as models
from . import module as module
from . import recipe as recipe
from . import routing as routing
from . import uncertainty as uncertainty
from .api import cross_validate as cross_validate
from .api import evaluate as evaluate
from .api import fit as fit
from .formats.checkpoint import load as load
from .formats.checkpoint import save as save
from .inspection import inspect as inspect
from .models import create_model as create_model
from .models import list_models as list_models
from .models import register_model as register_model
from .module import ClassifierModule as ClassifierModule
from .recipe import Recipe as Recipe
from .uncertainty import Predictor as Predictor

__version__: str

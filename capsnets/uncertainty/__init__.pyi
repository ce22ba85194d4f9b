from .measures import Uncertainty as Uncertainty
from .measures import measure_uncertainty as measure_uncertainty
from .prediction import Prediction as Prediction
from .predictor import Predictor as Predictor

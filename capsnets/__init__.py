from capsnets import layers, routing
from capsnets.models import create_model, list_models, register_model

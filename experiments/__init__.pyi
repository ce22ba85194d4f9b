from .api import explain as explain
from .api import predict as predict
from .api import report as report

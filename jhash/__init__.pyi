from .data import Dataset as Dataset
from .data import load_dataset as load_dataset
from .errors import InputError as InputError

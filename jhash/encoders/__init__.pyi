from .bag_of_words import BagOfWords as BagOfWords
from .embedding import embed_class_names as embed_class_names
from .image_io import open_photo as open_photo
from .images import ImageEncoder as ImageEncoder
from .images import load_resnet as load_resnet
from .images import resnet_features as resnet_features
from .interface import Encoder as Encoder
from .interface import EncoderFactory as EncoderFactory
from .interface import Pretrained as Pretrained
from .interface import encode_queries as encode_queries
from .loading import ENCODERS as ENCODERS
from .loading import load_encoder as load_encoder

DEFAULT_IMAGE_ENCODER: str
DEFAULT_JOINT_ENCODER: str
DEFAULT_TEXT_ENCODER: str

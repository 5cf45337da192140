"""Deep joint-semantics reconstructing hashing."""

from typing import Literal

from jhash.methods.ucmhr import UCMHR


class DJSRH(UCMHR):
    """The method that UCMHR extends: its loss `L(H_1, H_2)` alone, with no graph branch.

    Su, Zhong and Zhang, ICCV 2019, with their weights, width and optimiser. On Wiki they set beta
    and gamma to 0.3.

    Departures: on features, the image encoder has one hidden layer like the text encoder, where
    the paper fine-tunes AlexNet; and a view that `2 cos - 1` does not suit gets centred cosines.
    """

    alpha: float = 1.0
    beta: float = 0.1
    gamma: float = 0.1
    scale: float = 1.5
    image_noise: float = 0.0
    similarity: Literal["centred", "shifted"] = "shifted"
    gcn: bool = False
    hidden: int = 4096
    optimizer: Literal["adamw", "sgd"] = "sgd"
    learning_rate: float = 1e-2
    momentum: float = 0.9
    weight_decay: float = 5e-4

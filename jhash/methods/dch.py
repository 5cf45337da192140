"""Discrete cross-modal hashing."""

from typing import Literal

from jhash.methods.sdh import SDH


class DCH(SDH):
    """SDH with one linear hash function for each of two views, and codes that they share.

    Xu, Shen, Yang, Shen and Li, IEEE TIP 2017.

        min |Y - B W|^2 + lambda |W|^2 + nu sum_t (|B - X_t P_t|^2 + hash_penalty |P_t|^2)

    The equations were not checked against the paper. Departure: Y is centred, as in `SDH`.
    """

    hash_penalty: float = 1.0
    features: Literal["linear", "rbf"] = "linear"

    views = 2

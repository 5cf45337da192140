"""The launchers. Run one as `python launch/train.py`, or installed as `jhash train`."""

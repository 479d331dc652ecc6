"""The batch job from files of observations to a folder of features."""

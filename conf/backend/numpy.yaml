name: numpy
# float32 or float64.
dtype: float32

def run(x, skip, gain):
    h = x + skip
    return h * h * gain, h

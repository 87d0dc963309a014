ALPHA = 3


def halved(x):
    return x / 2

def run(y, slots, p):
    return (y[slots] * p[..., None]).sum(1)

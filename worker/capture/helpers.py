"""The functions that a written task.py may need, by name."""

HELPERS = {
    "recorded": '''
def recorded(name, shape, distinct_below=0):
    """The example's values. A larger shape repeats them, unless they have to be distinct."""
    values = torch.tensor(json.loads(Path(__file__).with_name("values.json").read_text())[name])
    count = math.prod(shape)
    if len(values) < count <= distinct_below:
        seeded = torch.Generator().manual_seed(sum(name.encode()))  # What fits once always does.
        values = torch.randperm(distinct_below, generator=seeded, device="cpu").to(values.device)
        return values[:count].view(shape)
    return values.repeat(count // len(values) + 1)[:count].view(shape)
''',
    "strided": """
def strided(tensor, strides):
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, strides))
    return tensor.new_zeros(span).as_strided(tensor.shape, strides).copy_(tensor)
""",
    "strewn": '''
def strewn(tensor, rare, seen):
    """With the value `rare`, if the example had it there. Some rows get none, unless it is 0."""
    if rare in seen and tensor.numel():
        few = torch.randint(tensor.numel(), (math.prod(tensor.shape[:-1]) // 3 + 1,))
        tensor.view(-1)[slice(0, None, 2) if rare == "0" else few] = float(rare)
    return tensor
''',
}

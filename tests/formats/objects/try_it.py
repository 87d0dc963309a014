import torch
from layers import Cache, Step


class Config:
    def __init__(self, width, act="relu"):
        self.width, self.act, self.scale, self.name = width, act, 0.5, "unread"


model = Step(Config(24)).cuda()
model.marked_by_a_library = True
model.head.weight = model.embed.weight
cache = Cache(torch.zeros(6, 5, 24, device="cuda"))
with torch.no_grad():
    for _ in range(2):
        model(torch.randn(5, 24, device="cuda"), cache=cache)

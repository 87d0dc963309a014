import torch
from ops import bucketize

torch.manual_seed(0)
x = torch.randn(300, device="cuda")
edges = torch.linspace(-2, 2, 9, device="cuda")
bucketize(x, edges)
bucketize(x, edges, right=True)

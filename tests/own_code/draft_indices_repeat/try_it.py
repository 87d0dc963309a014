import ops
import torch

torch.manual_seed(0)
query_start = torch.tensor([0, 5, 45, 50], dtype=torch.int32, device="cuda")
cu_kept = torch.tensor([0, 3, 43, 44, 49], dtype=torch.int32, device="cuda")
ops.kept_token_indices(query_start, cu_kept)

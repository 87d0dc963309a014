"""Known mistakes in a backward pass. They are recognised by the call in which it failed."""

from flopsmith.agents.feedback.mistakes import Mistake

_IN_BACKWARD = r"def backward\("

TRAINING_KNOWN = (
    Mistake(
        codes=("no_gradient",),
        line=r"\w\[.*\]\(",
        fix="Launch the kernels in the `forward` and `backward` of a `torch.autograd.Function`, "
        "and return what its `apply` returns.",
        why="Autograd does not see a Triton launch, so its output has no gradient.",
    ),
    Mistake(
        message="with further forward passes",
        kinds=("mismatch", "runtime"),
        line=r"def forward\(",
        fix="Keep what the backward pass needs in `ctx`, and allocate it anew in every call.",
        why="Several layers or micro-batches run forward before any runs backward, so a global, "
        "a class or a cached buffer then holds a later call's data.",
    ),
    Mistake(
        message="through a retained graph",
        kinds=("mismatch", "runtime"),
        line=r"saved_tensors",
        fix="Write the gradients to new tensors, and zero any accumulator in `backward` itself.",
        why="A second backward pass reads the saved tensors again, and must find them unchanged.",
    ),
    Mistake(
        message=r"with a (broadcast|strided) upstream gradient",
        kinds=("mismatch", "runtime", "rule"),
        line=_IN_BACKWARD,
        fix="Call `.contiguous()` on each upstream gradient, or pass its strides to the kernel.",
        why="Its layout is the caller's choice. After `.sum()` all its strides are 0.",
    ),
    Mistake(
        message=r"needs (no|a) gradient|when the loss uses output",
        kinds=("mismatch", "runtime"),
        line=r"needs_input_grad|set_materialize_grads",
        fix="Give each input's gradient whenever its own entry of `ctx.needs_input_grad` is set, "
        "and take an upstream gradient of `None` for zeros.",
        why="Any input may be frozen, and a loss need not use every output.",
    ),
)

WRONG_GRADIENT = Mistake(
    message=r"^the gradient of `",
    kinds=("mismatch",),
    line=_IN_BACKWARD,
    fix="The forward pass's outputs were right in this call. Derive that gradient again, with "
    "a term for every output, and see that masked lanes and rows add nothing to its sums. It "
    "needs its input's shape and dtype.",
    why="Gradients are held to autograd in float64, with random upstream gradients.",
)

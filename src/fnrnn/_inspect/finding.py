"""What `find_nonfinite` returns."""

from dataclasses import dataclass

from fnrnn._inspect.report import Page, Report


@dataclass(frozen=True, repr=False)
class Finding(Report):
    """Where a NaN or infinity first appears. A field is None where it does not apply.

    Attributes:
        source: `"input"`, `"state"`, a parameter's name such as `"weight_hh_l1"`, a gate that
            overflowed such as `"gate z"`, `"output"`, `"dropout"` or `"loss"`.
        backward: Whether it is in the gradient of `source`, after a finite forward pass.
        value: `nan`, `inf` or `-inf`.
        index: Its place in the parameter, or else its feature or unit.
        layer: The layer.
        reverse: Whether it is in the reverse direction.
        step: The step, counted in the input's order. For a parameter, the first step to read it.
        row: The row of the batch. An unbatched call has only row 0.
        path: The layer's or the cell's place in the model. It is empty for the model itself.
    """

    source: str
    backward: bool
    value: float
    index: tuple[int, ...]
    layer: int | None = None
    reverse: bool | None = None
    step: int | None = None
    row: int | None = None
    path: str = ""

    def _page(self) -> Page:
        is_gate = self.source.startswith("gate")
        subject = self.source if is_gate or {"_", "."} & set(self.source) else f"the {self.source}"
        if self.backward:
            title = f"The gradient of {subject} is the first to hold {self.value}"
        elif self.source == "output" and self.layer is None:
            title = f"The model's output holds {self.value}, which is from no recurrent step"
        elif is_gate or self.source in ("output", "dropout"):
            title = f"An overflow in {subject} gives {self.value}"
        else:
            title = f"The first {self.value} comes from {subject}"
        fields = {
            "path": self.path or None,
            "pass": "backward" if self.backward else "forward",
            "layer": self.layer,
            "direction": {True: "reverse", False: "forward", None: None}[self.reverse],
            "step": self.step,
            "row": self.row,
            "index": list(self.index) or None,
        }
        return Page(title, [[name, str(v)] for name, v in fields.items() if v is not None])

"""One colour for each phase, purpose, collective, dispatcher and run, in every panel."""

from matplotlib.colors import LinearSegmentedColormap

INK, MUTED, FAINT, GREY = "#1f2328", "#59636e", "#e6e8eb", "#b4b9bf"
# Okabe and Ito's palette for the colour-blind, and two of Paul Tol's.
BLUE, ORANGE, GREEN, RED, PINK, SKY, YELLOW = (
    "#0072b2", "#e69f00", "#009e73", "#d55e00", "#cc79a7", "#56b4e9", "#f0e442",
)  # fmt: skip
INDIGO, WINE = "#332288", "#882255"

COLOURS = {
    # phases
    "reference": SKY, "forward": BLUE, "backward": GREEN, "optimizer": INDIGO,
    "communication": ORANGE, "waiting": GREY, "hidden": YELLOW, "other": MUTED,
    # purposes, in colours that no phase has, since the timeline shows both
    "dispatch": RED, "combine": PINK, "routing": INK, "gradients": WINE, "parameters": "#999933",
    "tensor": "#44aa99", "pipeline": "#aa4499", "checkpoint": "#ddcc77", "metrics": MUTED,
    # collectives
    "all_to_all": BLUE, "all_gather": ORANGE, "reduce_scatter": GREEN, "all_reduce": WINE,
    "broadcast": SKY, "send": PINK,
}  # fmt: skip
RUNS = (BLUE, ORANGE, GREEN, RED, PINK, SKY, INDIGO, WINE)
DISPATCHERS = (ORANGE, BLUE, GREEN, PINK, RED, SKY, INDIGO, WINE)
SHADES = LinearSegmentedColormap.from_list("amount", ["#e9f1f9", SKY, BLUE, "#082a55"])

"""PCA of the detector's features, by domain."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from sklearn.decomposition import PCA

from gnas.report.probe import Sight
from recipnorm.page.figures import Group, Panel, chart, cloud
from recipnorm.page.palette import colours


def principal_components(sights: Mapping[str, Sequence[Sight]]) -> Group:
    legend = colours(sights)
    seen = [(legend[domain], sight) for domain in sights for sight in sights[domain]]
    clouds = {
        ("Backbone", "images, each the mean of its last stage"): [(c, s.scene) for c, s in seen],
        ("Box head", "labelled objects"): [(c, row) for c, s in seen for row in s.objects],
    }
    panels = []
    for (title, what), points in clouds.items():
        rows = np.array([row for _, row in points])
        if len(rows) > 2 and np.ptp(rows, axis=0).any():
            uri = _scatter(rows, np.array([colour for colour, _ in points]))
            panels.append(Panel(title, uri, f"{len(rows):,} {what}"))
    return Group(panels, legend)


@chart
def _scatter(axes: Axes, rows: np.ndarray, point_colours: np.ndarray) -> None:
    pca = PCA(2, svd_solver="randomized", random_state=0)
    cloud(axes, pca.fit_transform(rows), point_colours)
    first, second = pca.explained_variance_ratio_
    axes.set(xlabel=f"first: {first:.0%} of the variance", ylabel=f"second: {second:.0%}")

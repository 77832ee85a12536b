import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib import pyplot
from numpy.testing import assert_allclose
from sklearn import metrics
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.svm import LinearSVC

from kstack import Average, BestWeights, KstackError
from kstack.report.drawing import label_text
from tests.helpers import numeric, quiet_stack, run_script
from tests.report.stacks import AWKWARD, WEIGHTS, N, awkward, rows_of, texts, two_levels


def marks(ax, marker):
    return [line.get_xdata() for line in ax.lines if line.get_marker() == marker]


def curves(ax):
    return [line.get_data() for line in ax.lines[:-1]]


def legend(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def test_importing_and_showing_a_stack_leaves_matplotlib_alone():
    done = run_script("""
        import sys
        from kstack import Stack
        from kstack.report.majority import majority_vote_error
        Stack([[0.0], [1.0]] * 5, target=[0, 1] * 5)._repr_html_()
        assert "matplotlib" not in sys.modules
    """)
    assert done.returncode == 0, done.stderr


def test_scores_show_the_top_level_first_then_the_best_with_each_fold():
    stack, y = two_levels("regression")
    ax = stack.run().plot.scores()
    rmse = metrics.root_mean_squared_error
    pooled = {name: rmse(y, stack[name].oof) for name in stack}
    assert rows_of(ax) == ["blend", *sorted(["line", "tree"], key=pooled.get)]
    assert_allclose(np.ravel(marks(ax, "o")), [pooled[name] for name in rows_of(ax)])
    by_fold = [[rmse(y[v], stack[name].oof[v]) for _, v in stack.folds] for name in rows_of(ax)]
    assert_allclose(marks(ax, "|"), by_fold)
    assert "lower is better" in ax.get_xlabel()


def test_scores_say_where_rows_differ_and_where_a_member_has_none():
    X, y, _ = numeric()
    stack = quiet_stack(X, target=y, metric="logloss").add_level([LinearSVC()]).run()
    with pytest.raises(KstackError, match="Margins have no logloss"):
        stack.plot.scores()
    stack.add("line", LogisticRegression()).run()
    stack.add_predictions(
        np.append([np.nan] * 20, stack["line"].oof[20:] ** 2), name="part", missing="drop"
    )
    shown = texts(stack.plot.scores())
    assert "margins: no score" in shown
    assert sum(text.endswith(" on 100 rows") for text in shown) == 1


def test_the_heat_map_holds_each_pairs_weighted_correlation():
    stack, y = two_levels("regression", sample_weight=WEIGHTS)
    ax = stack.run().plot.correlations()
    products = np.cov([stack[name].oof - y for name in rows_of(ax)], aweights=WEIGHTS)
    expected = products / np.sqrt(np.outer(products.diagonal(), products.diagonal()))
    np.fill_diagonal(expected, np.nan)
    assert_allclose(ax.images[0].get_array().filled(np.nan), expected)


def test_weights_are_those_of_a_combiner_that_learnt_them():
    X, y, _ = numeric("regression")
    noise = np.random.RandomState(0).randn(40, len(y))
    stack = quiet_stack(X, target=y)
    for k, own in enumerate(noise):
        stack.add_predictions(y + own, name=f"m{k}", cv=stack.folds)
    stack.add_level({"mean": Average(), "best": BestWeights()}).run()
    assert stack.final.name == "mean"
    ax, weights = stack.plot.weights(), stack["best"].weights
    assert rows_of(ax) == list(weights.nlargest(30).index)
    assert_allclose([bar.get_width() for bar in ax.patches], weights.nlargest(30))
    assert f"10 more, with {weights.nsmallest(10).sum():.3f}" in ax.get_xlabel()
    assert set(rows_of(stack.plot.scores())) == set(stack)


@pytest.mark.parametrize("mode", ["stacking", "blending"])
@pytest.mark.parametrize("weights", [None, WEIGHTS])
def test_roc_curves_are_scikit_learns_on_the_covered_rows(mode, weights):
    stack, y = two_levels(sample_weight=weights)
    stack.add("svm", LinearSVC()).run(mode, holdout=0.4 if mode == "blending" else None)
    ax, rows = stack.plot.roc(), ~np.isnan(stack.final.oof)
    own = None if weights is None else weights[rows]
    assert legend(ax)[-1].endswith("blend")
    assert ax.lines[3].get_color() == "black"
    for label, curve in zip(legend(ax), curves(ax), strict=True):
        area, name = label.split()
        given = y[rows], stack[name].oof[rows]
        assert area == f"{metrics.roc_auc_score(*given, sample_weight=own):.4f}"
        assert_allclose(
            curve, metrics.roc_curve(*given, sample_weight=own, drop_intermediate=False)[:2]
        )


def test_a_long_roc_curve_keeps_a_rare_class_and_few_points():
    rng = np.random.RandomState(0)
    y = rng.rand(60_000) < 0.002
    stack = quiet_stack(np.zeros((len(y), 1)), target=y)
    stack.add_predictions(1 / (1 + np.exp(6 - 2 * y - rng.randn(len(y)))), name="m")
    [curve] = curves(stack.plot.roc())
    assert len(curve[0]) < 1200
    assert metrics.auc(*curve) == pytest.approx(metrics.roc_auc_score(y, stack["m"].oof), abs=1e-3)


def test_roc_is_the_mean_over_classes_or_targets_unless_one_is_picked():
    for task, several, pick in [
        ("multiclass", False, {"label": 1}),
        ("binary", True, {"target": "second"}),
    ]:
        stack, y = two_levels(task, several=several)
        oof, truth = stack.run()["line"].oof, y if several else np.eye(3)[y]
        areas = metrics.roc_auc_score(truth, oof, average=None)
        for options, expected in [({}, areas.mean()), (pick, areas[1])]:
            ax = stack.plot.roc("line", **options)
            assert legend(ax) == [f"{expected:.4f}  line"]
            assert metrics.auc(*curves(ax)[0]) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("normalize", [None, "true"])
def test_the_confusion_matrix_is_weighted_and_on_the_holdout(normalize):
    labels = np.array(["low", "mid", "high"])[numeric("multiclass", N)[1]]
    stack, y = two_levels("multiclass", y=labels, sample_weight=WEIGHTS)
    final = stack.run("blending", holdout=0.4).final
    rows = ~np.isnan(final.oof[:, 0])
    y_pred = final.classes[final.oof[rows].argmax(axis=1)]
    expected = metrics.confusion_matrix(
        y[rows], y_pred, sample_weight=WEIGHTS[rows], normalize=normalize
    )
    ax = stack.plot.confusion_matrix(normalize=normalize)
    assert rows_of(ax) == ["high", "low", "mid"]
    assert_allclose(ax.images[0].get_array(), expected)


def test_the_confusion_matrix_of_cut_points_gives_the_members_score():
    y = np.digitize(numeric("regression", N)[1], [6, 10, 18]) * 2 + 1
    stack, _ = two_levels("regression", y=y, metric="qwk")
    ax = stack.run().plot.confusion_matrix("line")
    true, y_pred = np.indices((4, 4)).reshape(2, -1)
    counts = ax.images[0].get_array().data.ravel()
    kappa = metrics.cohen_kappa_score(true, y_pred, weights="quadratic", sample_weight=counts)
    assert rows_of(ax) == ["1", "3", "5", "7"]
    assert kappa == pytest.approx(stack["line"].score)


def test_the_confusion_matrix_of_one_of_several_targets():
    stack, y = two_levels(several=True)
    table = stack.run().plot.confusion_matrix(target="second").images[0].get_array()
    assert_allclose(table, metrics.confusion_matrix(y[:, 1], stack.final.oof[:, 1] > 0.5))


@pytest.mark.parametrize(("metric", "scale"), [("rmse", np.asarray), ("rmsle", np.log1p)])
def test_residuals_are_on_the_metrics_scale_and_sized_by_weight(metric, scale):
    stack, y = two_levels("regression", several=True, metric=metric, sample_weight=WEIGHTS)
    y_pred = stack.run("blending", holdout=0.5)["tree"].oof[:, 1]
    rows = ~np.isnan(y_pred) & (WEIGHTS > 0)
    [dots] = stack.plot.residuals("tree", target="second").collections
    y_pred, true = scale(y_pred[rows]), scale(y[rows, 1])
    assert_allclose(dots.get_offsets(), np.column_stack([y_pred, true - y_pred]))
    assert_allclose(dots.get_sizes() / dots.get_sizes().max(), WEIGHTS[rows] / 4)


def test_a_sample_of_residuals_keeps_the_outlier():
    y = np.random.RandomState(0).randn(30_000)
    stack = quiet_stack(np.zeros((len(y), 1)), target=y)
    stack.add_predictions(0.9 * y - 20 * (np.arange(len(y)) == 12_347), name="m")
    dots = stack.plot.residuals().collections[0].get_offsets()
    assert len(dots) < 5000
    assert dots[:, 1].max() == pytest.approx(20 + 0.1 * y[12_347])


def test_names_are_drawn_as_they_are_written():
    plot = awkward().run().plot
    for draw in (plot.scores, plot.correlations, plot.weights):
        assert set(AWKWARD) <= set(texts(draw()))
    assert set(AWKWARD) <= {text.partition("  ")[2] for text in texts(plot.roc())}
    assert {*AWKWARD[:2], "$<b>^$ on $<i>$"} <= set(texts(plot.confusion_matrix()))


@given(st.text("$\\_^{}a<&", min_size=1, max_size=8))
def test_any_name_is_rendered_letter_for_letter(name):
    label = pyplot.figure().text(0, 0, label_text(name))
    assert texts(label) == [name]
    pyplot.close()


def test_a_picture_goes_on_the_axes_given():
    stack, _ = two_levels()
    plot, (figure, axes) = stack.run().plot, pyplot.subplots(5)
    draws = plot.scores, plot.correlations, plot.weights, plot.roc, plot.confusion_matrix
    assert [draw(ax=ax) for draw, ax in zip(draws, axes, strict=True)] == list(axes)
    assert pyplot.get_fignums() == [figure.number]


@pytest.mark.parametrize(
    ("task", "several", "picture", "options", "message"),
    [
        ("regression", False, "roc", {}, "needs classes.*residuals"),
        ("regression", False, "confusion_matrix", {}, "needs classes.*residuals"),
        ("binary", False, "residuals", {}, "for regression.*confusion_matrix"),
        ("binary", False, "weights", {"model": "line"}, "'line' has no weights"),
        ("binary", False, "correlations", {"level": 2}, "need two members"),
        ("binary", False, "scores", {"models": ["lin"]}, "Did you mean 'line'"),
        ("binary", False, "scores", {"models": []}, "names no member"),
        ("binary", False, "roc", {"label": 0}, "three or more classes"),
        ("binary", False, "confusion_matrix", {"normalize": True}, "must be 'true'"),
        ("multiclass", False, "roc", {"label": 7}, "no class 7.*0, 1, 2"),
        ("binary", True, "confusion_matrix", {}, "Pass target= one of: first, second"),
        ("regression", True, "residuals", {"target": "frist"}, "Did you mean 'first'"),
    ],
)
def test_what_does_not_apply_is_refused_and_leaves_no_figure(
    task, several, picture, options, message
):
    stack = two_levels(task, several=several)[0].run()
    with pytest.raises(KstackError, match=message):
        getattr(stack.plot, picture)(**options)
    assert pyplot.get_fignums() == []


def test_outdated_results_are_not_drawn():
    stack = two_levels("regression")[0].run()
    plot = stack.plot
    stack.add("line", Ridge(5))
    for draw in (plot.scores, plot.correlations, plot.weights, plot.residuals):
        with pytest.raises(KstackError, match=r"Call run\(\)"):
            draw()

"""Other people's prediction files, as they really are."""

import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import logit
from scipy.stats import rankdata
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import root_mean_squared_error

from kstack import BestWeights, KstackError
from tests.combiners.simulated import simulate
from tests.engine.test_store import Tripwire
from tests.helpers import SHARED, needs_shared, numeric, plain_loop, quiet_stack

N, IDS, TEST_IDS = 300, np.arange(1, 301), np.arange(301, 401)


def case(task="binary", ids=(IDS, TEST_IDS), labels=None, **options):
    """An empty stack, the target, and two members' halves."""
    members, y = simulate(task, 400, 2)
    if task == "regression":
        members, y = [np.expm1(one / 2) for one in members], np.expm1(y / 2)
    y = y[:N] if labels is None else np.array(labels)[y[:N]]
    train, test = pd.DataFrame({"id": ids[0], "x": 0, "y": y}), pd.DataFrame({"id": ids[1], "x": 0})
    Path("team").mkdir(exist_ok=True)
    return (
        quiet_stack(train, test, target="y", id="id", **options),
        y,
        *((m[:N], m[N:]) for m in members),
    )


def assert_imported(member, halves, kind="probability"):
    assert_allclose(member.oof, halves[0], rtol=1e-5, atol=1e-7)
    assert_allclose(member.test, halves[1], rtol=1e-5, atol=1e-7)
    assert member.kind == kind


def shuffled(values, ids, id="id", name="p"):
    return pd.DataFrame({id: ids, name: values}).sample(frac=1, random_state=0)


WRITERS = {
    "oof_x.npy test_x.npy": lambda path, values, ids: np.save(path, values),
    "x_oof.npy x_preds.npy": lambda path, values, ids: np.save(path, np.c_[1 - values, values]),
    "oof_preds_x.npy test_preds_x.npy": lambda path, values, ids: np.save(path, values[:, None]),
    "x_oof.csv x_test.csv": lambda path, *half: shuffled(*half).to_csv(path, index=False),
    "oof_x.csv pred_x.csv": lambda path, *half: shuffled(*half, id="Passenger").to_csv(path),
    "oof_x.csv submission_x.csv": lambda path, *half: shuffled(*half, "ID", "y").to_csv(
        path, index=False, sep=";"
    ),
    "oof_x.csv.zip test_x.csv.zip": lambda path, *half: shuffled(*half).to_csv(path, index=False),
    "OOF-x.csv TEST-x.csv": lambda path, *half: shuffled(*half).to_csv(
        path, index=False, header=False
    ),
    "oof_x.txt test_x.txt": lambda path, values, ids: np.savetxt(path, values),
    "oof_x.csv test_x.csv": lambda path, values, ids: pd.DataFrame(values).to_csv(path),
    "oof_x.csv sub_x.csv": lambda path, values, ids: pd.Series(values, ids)[::-1].to_csv(path),
    "oof_x.parquet test_x.parquet": lambda path, *half: (
        shuffled(*half).set_index("id").to_parquet(path)
    ),
}


@pytest.mark.parametrize("text_ids", [False, True])
@pytest.mark.parametrize("names", WRITERS)
def test_a_pair_of_files_in_any_usual_form(names, text_ids):
    ids = [[f"{k:04}" for k in own] if text_ids else own for own in (IDS, TEST_IDS)]
    stack, _, halves, _ = case(ids=ids)
    for name, values, own in zip(names.split(), halves, ids, strict=True):
        WRITERS[names](f"team/{name}", values, own)
    assert list(stack.add_predictions("team")) == ["x"]
    assert_imported(stack["x"], halves)
    assert stack.leaderboard().loc["x", "note"] == "folds unknown"


def test_both_halves_in_one_file():
    stack, _, first, second = case()
    np.savez("team/first.npz", oof=first[0], test=first[1])
    parts = [
        shuffled(second[0], IDS).assign(part="oof"),
        shuffled(second[1], TEST_IDS).assign(part="test"),
    ]
    pd.concat(parts).to_csv("team/oof_second.csv", index=False)
    assert_imported(stack.add_predictions("team")["first"], first)
    assert_imported(stack["second"], second)


def test_a_network_trained_over_the_stacks_folds_is_a_full_member():
    X, y, X_test = numeric()
    stack = quiet_stack(X, X_test, target=y).add_level([LogisticRegression(C=0.01)])
    oof, test = plain_loop(LogisticRegression(), X, y, X_test, stack.folds)
    stack.add_predictions(oof * 0.9, test=test * 0.9, name="net", cv=stack.folds)
    stack.add_predictions(oof, test=test, name="net", cv=stack.folds).add_level(
        [BestWeights()]
    ).run()
    assert_imported(stack["net"], (oof, test))
    assert stack.final.caveats == ()
    other = quiet_stack(X, X_test, target=y).add_predictions(stack.export("team"))
    assert [other[name].caveats for name in other] == [(), ()]


def test_a_fold_column_says_which_folds():
    stack, _, (oof, test), _ = case(cv=np.arange(N) % 3)
    for name, fold, scale in (("same", IDS % 3, 1), ("other", IDS % 4, 0.9)):
        frame = pd.DataFrame({"id": IDS, "kfold": fold, "p": oof * scale})
        stack.add_predictions(frame, test=test * scale, name=name)
    assert (stack["same"].caveats, stack["other"].caveats) == ((), ("mixed folds",))


@pytest.mark.parametrize("labels", [[0, 1], ["no", "yes"]])
def test_a_column_named_like_the_target_is_the_truth_only_if_it_equals_it(labels):
    stack, y, (oof, test), second = case(labels=labels)
    stack.add_predictions(pd.DataFrame({"y": y, "p": oof}), test=test, name="with truth")
    assert_imported(stack["with truth"], (oof, test))
    stack.add_predictions(pd.DataFrame({"y": second[0]}), test=second[1], name="as prediction")
    assert_imported(stack["as prediction"], second)
    with pytest.raises(KstackError, match=r"'y' of 'bad' differs from the target in \d+ rows"):
        stack.add_predictions(pd.DataFrame({"y": y[::-1], "p": oof}), test=test, name="bad")
    with pytest.raises(KstackError, match="holds the target itself"):
        stack.add_predictions(y, test=test, name="bad")


def test_one_wide_file_of_many_models():
    stack, y, first, second = case()
    pd.DataFrame({"id": IDS, "oof_p": first[0], "oof_q": second[0], "target": y}).to_csv(
        "oof_all.csv"
    )
    pd.DataFrame({"id": TEST_IDS, "test_q": second[1], "test_p": first[1]}).to_csv("test_all.csv")
    assert_imported(stack.add_predictions("oof_all.csv")["all/oof_p"], first)
    assert_imported(stack["all/oof_q"], second)
    assert list(case()[0].add_predictions("oof_all.csv", column="oof_q")) == ["all"]


def test_class_columns_by_name_by_position_and_for_several_models():
    stack, _, first, second = case("multiclass", labels=["u", "v", "w"])

    def named(values, prefix):
        return pd.DataFrame(values, columns=[prefix + label for label in "uvw"]).iloc[:, ::-1]

    wide = [named(p, "p_").join(named(q, "q_")) for p, q in zip(first, second, strict=True)]
    stack.add_predictions(wide[0], test=wide[1], name="wide")
    assert_imported(stack["wide/p"], first)
    assert_imported(stack["wide/q"], second)
    stack = case("multiclass", labels=["u", "v", "w"])[0]
    assert_imported(
        stack.add_predictions(named(first[0], "prob_"), test=first[1], name="m")["m"], first
    )
    with pytest.raises(KstackError, match="another order: those for u, w"):
        stack.add_predictions(second[0][:, ::-1], test=second[1][:, ::-1], name="bad")


@pytest.mark.parametrize(
    ("change", "kind", "expected"),
    [
        (logit, "margin", logit),
        (rankdata, "rank", lambda p: rankdata(p) / len(p)),
        (lambda p: rankdata(p) / len(p), "rank", lambda p: rankdata(p) / len(p)),
        (lambda p: np.where(p > 0.5, "yes", "no"), "label", lambda p: p > 0.5),
    ],
)
def test_logits_ranks_and_labels_are_marked_for_what_they_are(change, kind, expected):
    stack, _, halves, other = case(labels=["no", "yes"], metric="accuracy")
    stack.add_predictions(change(halves[0]), test=change(halves[1]), name="m")
    assert_imported(stack["m"], [expected(half) for half in halves], kind)
    assert f"{kind}s" in stack.leaderboard().loc["m", "note"]
    stack.add_predictions(other[0], test=other[1], name="other").add_level([BestWeights()]).run()
    assert min(stack["m"].score, stack.final.score) > 0.65


@pytest.mark.parametrize("test_is_logged", [False, True])
def test_log_scale_predictions_are_never_logged_twice(test_is_logged):
    stack, _, (oof, test), other = case("regression", metric="rmsle")
    stack.add_predictions(np.log1p(oof), test=np.log1p(test) if test_is_logged else test, name="m")
    assert_imported(stack["m"], (oof, test), "value")
    assert_imported(
        stack.add_predictions(other[0], test=other[1], name="raw")["raw"], other, "value"
    )


def in_fold_order(oof, test):
    return oof[np.argsort(np.arange(N) % 5, kind="stable")], test


@pytest.mark.parametrize(
    ("task", "spoil", "message"),
    [
        ("binary", in_fold_order, "probably misaligned"),
        ("regression", in_fold_order, "probably misaligned"),
        ("multiclass", in_fold_order, "probably misaligned"),
        ("binary", lambda oof, test: (1 - oof, 1 - test), "other class's probability"),
        ("binary", lambda oof, test: (oof[2:], test), "has 298 rows and no ids"),
        (
            "binary",
            lambda oof, test: (shuffled(oof[2:], IDS[2:]), test),
            r"2 of the 300 training rows \(ids 1, 2\)",
        ),
        ("binary", lambda oof, test: (shuffled(oof, IDS + 1000), test), "none of the training ids"),
        ("binary", lambda oof, test: (shuffled(oof, IDS.clip(2)), test), "repeats 1 training id"),
        ("binary", lambda oof, test: (oof / 3, 1 - test / 3), "for the other class"),
        ("binary", lambda oof, test: (rankdata(oof) / N, test**4), "one scale"),
        ("binary", lambda oof, test: (oof * (IDS % 5 > 0), test), "never filled in"),
        ("regression", lambda oof, test: (oof, test * 5), "summed over the folds"),
        ("binary", lambda oof, test: ({"p": oof}, test), "is a dict"),
        ("binary", lambda oof, test: (oof, None), "no test predictions"),
        ("binary", lambda oof, test: (oof, test.round()), "its test half labels"),
        ("binary", lambda oof, test: (logit(oof), test), "one scale"),
        ("binary", lambda oof, test: (oof, np.r_[np.inf, test[1:]]), "1 infinite test"),
        ("binary", lambda oof, test: (oof, np.r_[np.nan, test[1:]]), "1 of the 100 test rows"),
        ("binary", lambda oof, test: (np.zeros((N, 2, 2)), test), "has shape"),
        ("multiclass", lambda oof, test: (oof[:, :2], test), "a column for each of 0, 1, 2"),
        ("regression", lambda oof, test: (oof * 100, test * 100), "not on the target's scale"),
    ],
)
def test_what_would_ruin_a_blend_is_refused(task, spoil, message):
    stack, _, halves, _ = case(task)
    oof, test = spoil(*halves)
    with pytest.raises(KstackError, match=message):
        stack.add_predictions(oof, test=test, name="m")


def test_check_false_overrides_a_suspicion():
    stack, _, halves, _ = case()
    oof, test = in_fold_order(*halves)
    assert_imported(stack.add_predictions(oof, test=test, name="m", check=False)["m"], (oof, test))


def test_unrelated_files_in_a_folder_are_skipped_with_a_notice(capsys):
    stack, y, (oof, test), _ = case()
    for name, values in {"oof_x": oof, "test_x": test, "test_alone": test, "y": y}.items():
        np.save(f"team/{name}.npy", values)
    Path("team/model.pkl").write_bytes(b"")
    assert list(stack.add_predictions("team")) == ["x"]
    output = capsys.readouterr().err
    assert "test_alone.npy: no out-of-fold file" in output
    assert "model.pkl, y.npy: not named as predictions" in output


@pytest.mark.parametrize("name", ["oof.pkl", "oof.pkl.gz", "oof.npy", "oof_array.npy", "oof.npz"])
def test_a_pickle_is_refused_and_runs_no_code(name):
    stack, path = case()[0], Path("team", name)
    path.write_bytes(pickle.dumps(Tripwire()))
    if name in ("oof_array.npy", "oof.npz"):
        (np.savez if name == "oof.npz" else np.save)(path, np.array([Tripwire()]))
    with pytest.raises(KstackError, match=r"is a pickle.*pass the arrays"):
        stack.add_predictions("team")
    assert not Path("tripped").exists()


@pytest.mark.parametrize("alone", [False, True])
def test_in_sample_predictions_are_flagged_and_honest_ones_are_not(alone, capsys):
    X, y, _ = numeric(n=1500)
    (X, X_test), y = (X[:1000], X[1000:]), y[:1000]
    stack = quiet_stack(X, X_test, target=y)
    forest = RandomForestClassifier(30, random_state=0)
    if not alone:
        oof, test = plain_loop(forest, X, y, X_test, stack.folds)
        stack.add_predictions(oof, test=test, name="honest")
    forest.fit(X, y)
    stack.add_predictions(forest.predict_proba(X), test=forest.predict_proba(X_test), name="leaky")
    assert "'leaky' looks in-sample" in capsys.readouterr().err
    notes = stack.add_level([BestWeights()]).run().leaderboard()["note"]
    assert set(notes.index[notes.str.contains("may be in-sample")]) == {"leaky", "bestweights"}


@needs_shared
def test_real_arrays_that_cover_only_a_holdout():
    folder = SHARED / "oof_gridlock"
    y, lgbm = np.load(folder / "y_log.npy"), np.load(folder / "oof_lgbm.npy")
    stack = quiet_stack(np.zeros((len(y), 1)), target=y)
    with pytest.raises(KstackError, match=r"(?s)4 files cannot be imported.*missing='drop'"):
        stack.add_predictions(folder)
    board = (
        stack.add_predictions(folder, missing="drop")
        .add_level([BestWeights(), Ridge()])
        .run()
        .leaderboard()
    )
    assert set(board.index) == {"cat", "et", "lgbm", "xgb", "bestweights", "ridge"}
    assert set(board["rows"]) == {7872}
    held = ~np.isnan(lgbm)
    assert stack["lgbm"].score == pytest.approx(root_mean_squared_error(y[held], lgbm[held]))


@pytest.mark.parametrize("truth", [lambda y: y.round(2), np.log])
def test_a_rounded_or_logged_truth_and_a_feature_are_not_taken_for_the_model(truth):
    stack, y, (oof, test), _ = case("regression")
    halves = pd.DataFrame({"y": truth(y), "x": 1, "oof": oof}), pd.DataFrame({"x": 1, "y": test})
    assert_imported(
        stack.add_predictions(halves[0], test=halves[1], name="m")["m"], (oof, test), "value"
    )


@pytest.mark.parametrize(
    "form",
    [
        lambda p, ids: pd.Series(p, ids)[::-1],
        lambda p, ids: p * 100,
        lambda p, ids: pd.DataFrame({"prob_0": 1 - p, "prob_1": p, "pred": p.round()}),
    ],
)
def test_ids_in_the_index_per_cent_and_hard_labels_alongside(form):
    stack, _, (oof, test), _ = case()
    stack.add_predictions(form(oof, IDS), test=form(test, TEST_IDS), name="m")
    assert_imported(stack["m"], (oof, test))


def test_class_columns_with_a_suffix_are_matched_by_label():
    stack, _, halves, _ = case("multiclass", labels=["COVID", "flu", "well"])
    oof, test = (pd.DataFrame(half, columns=["COVID_p", "flu_p", "well_p"]) for half in halves)
    assert_imported(stack.add_predictions(oof, test=test.iloc[:, ::-1], name="m")["m"], halves)


def test_a_saved_index_that_could_be_ids_is_not_guessed_at():
    stack, _, (oof, test), _ = case(ids=(np.arange(N)[::-1], TEST_IDS))
    pd.Series(oof).to_csv("oof.csv")
    with pytest.raises(KstackError, match="may be ids or a saved row number"):
        stack.add_predictions("oof.csv", test=test)


def test_an_honest_member_that_is_far_ahead_is_not_flagged():
    rng = np.random.RandomState(0)
    y = rng.randn(2000)
    stack = quiet_stack(np.zeros((1000, 1)), np.zeros((1000, 1)), target=y[:1000])
    for name, noise in {"best": 0.2, "weak": 1.5, "weaker": 2}.items():
        oof, test = np.split((y + noise * rng.randn(2000)) / (1 + noise**2), 2)
        stack.add_predictions(oof, test=test, name=name)
    assert stack["best"].caveats == ("folds unknown",)

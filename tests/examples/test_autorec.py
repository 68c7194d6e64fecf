import numpy as np
import pytest
import tensorflow as tf

from examples import autorec

ROWS = [
    (1 + i // 3 * 7, [50, 1193, 3][i % 3], [4, 3.5, 0.5, 5][i % 4], 978300760) for i in range(12)
]


def lines(separator, rows=ROWS):
    return "".join(separator.join(map(str, row)) + "\n" for row in rows)


def read(tmp_path, text):
    (tmp_path / "ratings").write_text(text, encoding="utf-8")
    return autorec.read_ratings(tmp_path / "ratings")


def test_it_clearly_beats_the_mean_rating():
    error, baseline = autorec.held_out_errors(*autorec.generated_ratings(300, 200, density=0.3))
    assert error < 0.75 * baseline


def test_steps_move_only_the_rated_items_and_are_traced_once():
    model = autorec.AutoRec(items=6)
    for items in ([0, 1, 2, 3, 4, 5], [4, 1, 4], [2]):
        before = [weight.numpy() for weight in (model.V, model.W, model.b)]
        model.train_step(np.zeros(len(items), "int64"), items, tf.ones(len(items)))
        for old, new, axis in zip(before, (model.V, model.W, model.b), (0, 1, 0), strict=True):
            assert set(np.nonzero(old != new.numpy())[axis]) == set(items)
    assert model.train_step.experimental_get_tracing_count() == 1


@pytest.mark.parametrize(
    "text",
    [
        lines("\t"),
        lines("::"),
        "userId,movieId,rating,timestamp\n" + lines(","),
        '\ufeff"userId";"movieId";"rating";"timestamp"\r\n' + lines(";") + ";;;\n\n",
        "Timestamp,Rating,MovieID,UserID\n" + lines(",", [row[::-1] for row in ROWS]),
    ],
    ids=["u.data", "ratings.dat", "ratings.csv", "spreadsheet", "reordered"],
)
def test_movielens_files_are_read(tmp_path, text):
    user, item, stars = read(tmp_path, text)
    assert user.tolist() == [0, 0, 0, 1, 1, 1, 2, 2, 2, 3, 3, 3]
    assert item.tolist() == [0, 1, 2] * 4
    assert stars.tolist() == [4, 3.5, 0.5, 5] * 3


@pytest.mark.parametrize(
    "text",
    [
        "",
        "movieId,title,genres\n1,A Film (1995),Comedy\n",
        "userId,movieId,rating,timestamp\n",
        lines("\t") + "7\t50\n",
        lines("\t") + "7\t50\t978300760\t4\n",
        "userId;movieId;rating;timestamp\n" + lines(";").replace(".", ","),
        lines("\t", [(user, item, "3,5", time) for user, item, _, time in ROWS]),
    ],
    ids=["empty", "movies", "header", "cut off", "no stars", "decimal comma", "headless comma"],
)
def test_other_files_get_one_clear_error(tmp_path, text):
    with pytest.raises(SystemExit, match="as MovieLens ratings"):
        read(tmp_path, text)

"""AutoRec (Sedhain et al., 2015): each step trains only the weights of the items that were rated.

python examples/autorec.py            # generated low-rank ratings
python examples/autorec.py u.data     # MovieLens: u.data, ratings.dat or ratings.csv
"""

import argparse

import keras
import numpy as np
import pandas as pd
import tensorflow as tf

import gradsight as gs

COLUMNS = ["userid", "movieid", "rating"]
HIDDEN, USERS_PER_STEP, EPOCHS = 64, 16, 20


def generated_ratings(users=600, items=800, rank=4, density=0.1):
    rng = np.random.default_rng(0)
    taste = rng.normal(size=(users, rank)) @ rng.normal(size=(rank, items)) / np.sqrt(rank)
    stars = np.clip(np.round(3.3 + taste + rng.normal(0, 0.3, taste.shape)), 1, 5)
    user, item = np.nonzero(rng.random(stars.shape) < density)
    return user, item, stars[user, item].astype("float32")


def read_ratings(path):
    """Users and items, both renumbered from 0, and their ratings."""
    try:
        table = pd.read_csv(path, sep="::|[\t,;]", engine="python", header=None, dtype=str)
        table = table.apply(lambda column: column.str.strip('" ')).replace("", None)
        table = table.dropna(how="all").dropna(how="all", axis=1)
        header = table.iloc[0].str.lower()
        if set(COLUMNS) <= set(header):
            table = table[1:].set_axis(header, axis=1)[COLUMNS]
        elif len(header) != 4:
            raise ValueError(f"its lines have {len(header)} fields, not 4")
        user, item, stars = table.iloc[:, :3].astype(float).to_numpy().T
        valid = (user % 1 == 0) & (item % 1 == 0) & (stars >= 0.5) & (stars <= 5)
        if not valid.all():
            raise ValueError(f"it has the row {table[~valid].iloc[0].tolist()}")
        if len(stars) < 10:
            raise ValueError("it has fewer than 10 ratings")
    except (OSError, ValueError, IndexError) as error:
        raise SystemExit(
            f"Cannot read {path} as MovieLens ratings: {error}. Give u.data, ratings.dat or "
            "ratings.csv, in UTF-8: on each line a user id, a movie id, 0.5 to 5 stars and a time."
        ) from None
    return pd.factorize(user)[0], pd.factorize(item)[0], stars.astype("float32")


class AutoRec:
    """Rebuilds each user's ratings, less the mean rating, from those that are known."""

    def __init__(self, items):
        small = keras.initializers.RandomNormal(stddev=0.02)
        self.V = keras.Variable(small((items, HIDDEN)), name="V")
        self.mu = keras.Variable(tf.zeros(HIDDEN), name="mu")
        self.W = keras.Variable(small((HIDDEN, items)), name="W")
        self.b = keras.Variable(tf.zeros(items), name="b")
        self.weights = [self.V, self.mu, self.W, self.b]
        self.optimizer = keras.optimizers.AdamW(0.003, weight_decay=0.5)
        self.optimizer.build(self.weights)

    def encode(self, user, item, rating, users):
        inputs = tf.gather(self.V, item) * rating[:, None]
        return tf.tanh(tf.math.unsorted_segment_sum(inputs, user, users) / 4 + self.mu)

    def decode(self, codes, user, item):
        columns = tf.gather(self.W, item, axis=1)
        return tf.einsum("nh,hn->n", tf.gather(codes, user), columns) + tf.gather(self.b, item)

    # The signature leaves the number of ratings open, so the step is traced once.
    @tf.function(input_signature=[tf.TensorSpec([None], t) for t in ("int64", "int64", "float32")])
    def train_step(self, user, item, rating):
        present, user = tf.unique(user)
        with tf.GradientTape() as tape:
            codes = self.encode(user, item, tf.nn.dropout(rating, 0.3), tf.size(present))
            loss = tf.reduce_mean((self.decode(codes, user, item) - rating) ** 2)
        # Without this block, momentum and weight decay would move the unrated items' weights too.
        with gs.restrict(self.optimizer, (self.V, item), (self.W, np.s_[:, item]), (self.b, item)):
            self.optimizer.apply(tape.gradient(loss, self.weights), self.weights)


def held_out_errors(user, item, stars):
    """Trains on nine ratings in ten. Returns the RMSE on the rest of AutoRec and of the mean."""
    keras.utils.set_random_seed(0)
    rng = np.random.default_rng(0)
    test, train = np.split(rng.permutation(len(stars)), [len(stars) // 10])
    rating = stars - stars[train].mean()
    by_user = [rows.to_numpy() for _, rows in pd.Series(train).groupby(user[train])]

    model = AutoRec(item.max() + 1)
    for _ in range(EPOCHS):
        rng.shuffle(by_user)
        for start in range(0, len(by_user), USERS_PER_STEP):
            batch = np.concatenate(by_user[start : start + USERS_PER_STEP])
            model.train_step(user[batch], item[batch], rating[batch])

    codes = model.encode(user[train], item[train], rating[train], user.max() + 1)
    predicted = model.decode(codes, user[test], item[test]).numpy()
    return [np.sqrt(np.mean((guess - rating[test]) ** 2)) for guess in (predicted, 0)]


def main():
    parser = argparse.ArgumentParser(description="Trains AutoRec with gs.restrict.")
    parser.add_argument("ratings", nargs="?", help="a MovieLens ratings file")
    path = parser.parse_args().ratings
    user, item, stars = generated_ratings() if path is None else read_ratings(path)
    print(f"{len(stars):,} ratings of {item.max() + 1:,} items by {user.max() + 1:,} users")
    autorec, baseline = held_out_errors(user, item, stars)
    print(f"held-out RMSE: AutoRec {autorec:.3f}, mean rating {baseline:.3f}")


if __name__ == "__main__":
    main()

"""The text baseline: scikit-learn's TF-IDF bigrams with logistic regression.

python benchmarks/suites/tfidf.py train.csv test.csv          prints the accuracy
python benchmarks/suites/tfidf.py baseline.pickle test.csv    prints predictions
"""

import csv
import pickle
import sys
from pathlib import Path


def create_pipeline():
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline

    classifier = LogisticRegression(max_iter=1000)
    return make_pipeline(TfidfVectorizer(ngram_range=(1, 2)), classifier)


def read_columns(path: str) -> list[tuple[str, ...]]:
    """Return the columns of a CSV file, without the header."""
    with Path(path).open(encoding="utf-8", newline="") as file:
        return list(zip(*list(csv.reader(file))[1:], strict=True))


def main() -> None:
    source, test_path = sys.argv[1:]
    texts, labels = read_columns(test_path)
    if source.endswith(".csv"):
        print(create_pipeline().fit(*read_columns(source)).score(texts, labels))
    else:
        print(*pickle.loads(Path(source).read_bytes()).predict(texts), sep="\n")


if __name__ == "__main__":
    main()

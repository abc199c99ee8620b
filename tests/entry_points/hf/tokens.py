"""Tokenise without training."""

from sm_launch.entry_points.data.examples import Example
from sm_launch.entry_points.hf.dataset import corpus, tokenizing


def masked_corpus(folder, lines, tokenizer, length=128):
    corpus.write(folder, tokenizing.mlm(tokenizing.Encoder(tokenizer, length), [Example("", line) for line in lines]))
    return corpus.Corpus.open(folder)

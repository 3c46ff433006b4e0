//! Collectives between host ranks for the zeroshard engine.

//! The zeroshard command.

//! `zeroshard train`, run as a user runs it, with no network.

mod bad_input;
mod device;
mod from_scratch;
mod hub;
mod pretrained;
mod resume;
mod rows;
mod support;
mod tiny_model;

//! The `zeroshard` command.

fn main() -> std::process::ExitCode {
    zeroshard_cli::run(std::env::args_os()).into()
}

fn main() -> std::process::ExitCode {
    regcred::main()
}

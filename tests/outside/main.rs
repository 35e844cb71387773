//! Checks against programs that this project did not write. `.ci/run` installs them, and then runs
//! `cargo test --all-features --test outside -- --ignored`.

mod grpcio;
mod nginx;
#[path = "../../examples/support/shop.rs"]
mod shop;

/// Kills the program when the test ends, even by a panic.
struct Running(std::process::Child);

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

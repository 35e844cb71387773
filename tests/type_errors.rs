//! The commonest type errors name their fix. It compiles a user's project, with default features.

use std::{fs, path::Path, process::Command};

const MANIFEST: &str = r#"
[package]
name = "user"
edition = "2024"

[workspace]

[dependencies]
axum-core = "0.5"
http = "1"
hyper = "1"
tower = { version = "0.5", features = ["util"] }
"#;

/// The compiler's errors for a call with this request body and error type.
fn errors(body: &str, error: &str, call: &str) -> String {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let project = Path::new(env!("CARGO_TARGET_TMPDIR")).join("user");
    let main = format!(
        "use tower::{{Layer, Service, ServiceExt}};
        use tower_again::{{RetryLayer, RetryPolicy}};
        fn main() {{}}
        fn send(request: http::Request<{body}>) {{
            let inner = tower::service_fn(async |_: http::Request<{body}>| Ok::<_, {error}>(http::Response::new(String::new())));
            let mut service = RetryLayer::new(RetryPolicy::http()).layer(inner);
            let _ = {call};
        }}"
    );
    fs::create_dir_all(project.join("src")).unwrap();
    fs::write(project.join("Cargo.toml"), format!("{MANIFEST}tower-again = {{ path = {root:?} }}"))
        .unwrap();
    fs::write(project.join("src/main.rs"), main).unwrap();
    fs::copy(root.join("Cargo.lock"), project.join("Cargo.lock")).unwrap();
    let check = Command::new(env!("CARGO"))
        .args(["check", "--offline", "--quiet", "--target-dir", "target"])
        .current_dir(project)
        .output()
        .unwrap();
    if check.status.success() { String::new() } else { String::from_utf8(check.stderr).unwrap() }
}

#[test]
fn each_names_its_fix() {
    const BODY_TRAIT: &str = "WrapInReplayBodyOrEnableItsFeature";
    assert_eq!(errors("String", "std::io::Error", "service.oneshot(request)"), "");
    for (body, error, lacks, phrases) in [
        (
            "hyper::body::Incoming",
            "std::io::Error",
            BODY_TRAIT,
            [
                "cannot send a request body of type `hyper::body::Incoming` again",
                "wrap it: `request.map(tower_again::http::ReplayBody::new)`",
            ],
        ),
        (
            "String",
            "std::fmt::Error",
            "`std::fmt::Error: TransportError`",
            [
                "cannot tell whether an error of type `std::fmt::Error` is transient",
                "`.map_err(tower::BoxError::from)`, or implement `tower_again::http::TransportError`",
            ],
        ),
        (
            "axum_core::body::Body",
            "std::io::Error",
            BODY_TRAIT,
            [
                "cannot send a request body of type `Body` again",
                "for the body of axum, tonic or reqwest, turn on tower-again's feature of that name",
            ],
        ),
    ] {
        // As when the service is passed to axum or tonic.
        let in_a_bound = errors(body, error, "Service::call(&mut service, request)");
        assert!(phrases.iter().all(|phrase| in_a_bound.contains(phrase)), "{in_a_bound}");
        for call in ["service.call(request)", "service.oneshot(request)", "service.ready()"] {
            let in_a_method_call = errors(body, error, call);
            assert!(in_a_method_call.contains(lacks), "{in_a_method_call}");
        }
    }
}

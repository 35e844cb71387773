//! The redirects of `RetryMiddleware::client`, beside reqwest's own.

use http::{Extensions, HeaderMap, HeaderValue, Method};
use reqwest_middleware::{ClientWithMiddleware, Next};
use tower_again::RetryMiddleware;

use crate::{
    reqwest_client::{Outcome, plain, report},
    support::*,
};

fn following(builder: reqwest::ClientBuilder) -> ClientWithMiddleware {
    RetryMiddleware::client(builder, quick(exact())).max_redirects(10).build().unwrap()
}

fn moved(code: u16, location: &str) -> Reply {
    status(code).header("location", location)
}

#[tokio::test]
async fn each_redirect_is_followed_as_reqwest_follows_it() {
    for code in [300, 301, 302, 303, 304, 307, 308] {
        for method in [Method::GET, Method::HEAD, Method::POST, Method::PUT] {
            let mut seen = Vec::new();
            for client in [plain().build().unwrap().into(), following(plain())] {
                let script = script([moved(code, "../b?c"), status(200).text("done")]);
                let request = client.request(method.clone(), serve(&script).url + "x/a");
                let response = request
                    .bearer_auth("t")
                    .header("content-type", "a/b")
                    .body("order")
                    .send()
                    .await
                    .unwrap();
                seen.push((
                    (
                        response.status(),
                        response.url().path().to_owned(),
                        response.content_length(),
                    ),
                    script.seen.map(|seen| {
                        (seen.head.method.clone(), seen.head.uri.clone(), seen.body.clone())
                    }),
                    ["authorization", "content-type", "content-length"]
                        .map(|name| script.header(name)),
                ));
            }
            assert_eq!(seen[0], seen[1], "{code} {method}");
        }
    }
}

#[tokio::test]
async fn none_is_followed_unless_asked_and_one_too_many_is_an_error() {
    let script = script([moved(302, "/")]);
    let url = serve(&script).url;
    let client = RetryMiddleware::client(plain(), exact()).build().unwrap();
    assert_eq!(client.get(&url).send().await.unwrap().status(), 302);
    let error = following(plain()).get(&url).send().await.unwrap_err();
    assert_eq!((error.to_string().as_str(), script.attempts()), ("too many redirects", 12));
}

#[tokio::test]
async fn each_hop_has_its_own_retries_and_an_answered_post_is_not_among_them() {
    let closed = Port::new();
    let flaky = serve(&statuses([503, 200]));
    for (target, expected) in [(flaky.url, Some((2, None))), (closed.url(), None)] {
        let origin = script([moved(303, &target)]);
        let outcome = following(plain()).post(serve(&origin).url).body("order").send().await;
        assert_eq!((outcome.ok().as_ref().and_then(report), origin.attempts()), (expected, 1));
    }
}

#[tokio::test]
async fn credentials_do_not_cross_origins_whoever_adds_them() {
    fn sign<'a>(
        mut request: reqwest::Request,
        extensions: &'a mut Extensions,
        next: Next<'a>,
    ) -> Outcome<'a> {
        request.headers_mut().insert("authorization", HeaderValue::from_static("secret"));
        next.run(request, extensions)
    }
    let defaults =
        HeaderMap::from_iter([(http::header::AUTHORIZATION, HeaderValue::from_static("secret"))]);
    let signing =
        RetryMiddleware::client(plain(), exact()).max_redirects(10).with(sign).build().unwrap();
    for (client, own, abroad) in [
        (following(plain()), Some("secret"), None),
        (signing, None, None),
        (following(plain().default_headers(defaults)), None, Some(String::new())),
    ] {
        let other = script([moved(307, "/again"), status(200)]);
        let home = script([moved(307, "/near"), moved(307, &serve(&other).url)]);
        let mut key = HeaderValue::from_static("secret");
        key.set_sensitive(true);
        let mut request =
            client.get(serve(&home).url).header("cookie", "secret").header("x-api-key", key);
        if let Some(value) = own {
            request = request.header("authorization", value);
        }
        request.send().await.unwrap();
        assert_eq!(other.header("x-api-key"), [None, None]);
        assert_eq!(home.header("authorization"), vec![Some("secret".to_owned()); 2]);
        assert_eq!(
            (other.header("authorization"), other.header("cookie")),
            (vec![abroad; 2], vec![None; 2])
        );
    }
}

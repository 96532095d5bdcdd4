//! Checks from outside: the vendors' own clients against the doubles, and AWS's test suite and moto
//! against regcred's signatures.

use std::path::Path;

use axum::body::Bytes;
use axum::http::{HeaderMap, HeaderName};
use axum::{Router, routing::post};
use k8s_openapi::api::{authentication::v1::TokenRequest, core::v1::ServiceAccount};
use regcred::sigv4;
use testbed::prelude::*;
use testbed::vendors::{Aws, Azure, Clouds, Endpoint, Google, Integration, JFrog, Server, sigv4::Signed};

use super::{HOUR, credential, example, fails};

const SIGNING_SUITE: &str = "AWS_SIGNING_TEST_SUITE";
/// The cases with the path `/`, no query and plain headers, which is all that regcred sends.
const SIGNING_CASES: [&str; 10] = [
    "get-vanilla",
    "get-vanilla-query",
    "get-vanilla-with-session-token",
    "post-header-key-case",
    "post-header-key-sort",
    "post-header-value-case",
    "post-sts-header-before",
    "post-vanilla",
    "post-x-www-form-urlencoded",
    "post-x-www-form-urlencoded-parameters",
];

pub fn scenarios() -> Vec<Scenario> {
    let with_python = |scenario: Scenario| scenario.as_root().full_only().needs([Program::PythonClouds]);
    vec![
        Scenario::alone(signatures_match_aws_test_suite).given(SIGNING_SUITE),
        with_python(Scenario::shared(the_vendors_clients_drive_the_doubles)),
        with_python(Scenario::shared(moto_accepts_our_signatures)),
        // As root, nothing that the program might report can leave the sandbox.
        Scenario::shared(jfrogs_cli_drives_the_double).as_root().full_only().needs([Program::JFrogCli]),
    ]
}

async fn signatures_match_aws_test_suite(_: Site) -> Result<()> {
    let suite = std::env::var(SIGNING_SUITE)?;
    SIGNING_CASES
        .into_iter()
        .try_for_each(|case| check_signature(&Path::new(&suite).join(case)).context(case))
}

/// Holds both regcred's signer and the double's check to one case.
fn check_signature(case: &Path) -> Result<()> {
    let context: Value = serde_json::from_slice(&std::fs::read(case.join("context.json"))?)?;
    let request = std::fs::read_to_string(case.join("header-signed-request.txt"))?;
    let (head, body) = request.split_once("\n\n").unwrap_or((&request, ""));
    let (method, mut headers) = (head.split(' ').next().unwrap_or_default(), HeaderMap::new());
    for (name, value) in head.lines().skip(1).filter_map(|line| line.split_once(':')) {
        headers.insert(name.parse::<HeaderName>()?, value.parse()?);
    }
    let signer = sigv4::Signer {
        key_id: text(&context["credentials"]["access_key_id"]),
        secret: text(&context["credentials"]["secret_access_key"]),
        region: text(&context["region"]),
        service: text(&context["service"]),
        time: text(&context["timestamp"]).parse()?,
    };
    let signed = Signed::read(method, &headers, body.as_bytes()).context("the double finds no signature")?;
    let is_by = |secret| signed.is_by(secret, signer.region, signer.service);
    ensure!(is_by(signer.secret) && !is_by("another"), "the double judges it wrongly");

    let expected = headers.remove("authorization").context("it is not signed")?;
    let headers: Vec<_> =
        headers.iter().map(|(name, value)| (name.as_str(), value.to_str().unwrap())).collect();
    let ours = signer.authorization(method, &headers, body.as_bytes());
    ensure!(ours == expected, "{ours} is not {expected:?}");
    Ok(())
}

fn python(w: &World, script: &str) -> Cmd {
    let script = testbed::repository().join("tests/scenarios/registries").join(script);
    // The clients must find no credentials but those that they are given.
    let command = w.command(Program::PythonClouds).arg(script).env("HOME", w.dir());
    let command = command.env("AWS_EC2_METADATA_DISABLED", "true").env("NO_GCE_CHECK", "true");
    command.env("AWS_CA_BUNDLE", w.ca_file()).env("REQUESTS_CA_BUNDLE", w.ca_file())
}

async fn pullers_token(w: &World, namespace: &str, audience: &str) -> Result<String> {
    let request: TokenRequest = serde_json::from_value(json!({"spec": {"audiences": [audience]}}))?;
    let accounts = Api::<ServiceAccount>::namespaced(w.client(), namespace);
    let granted = accounts.create_token_request("puller", &Default::default(), &request).await?;
    Ok(text(&serde_json::to_value(granted)?["status"]["token"]).into())
}

async fn jfrogs_cli_drives_the_double(w: World) -> Result<()> {
    let (shop, jfrog) = (w.namespace("shop").await?, JFrog::start(&w).await?);
    let integration = jfrog.integration_for(&w.identity(&shop, "puller", json!({})).await?, HOUR);
    jfrog.integrate("k8s", integration.clone());
    let exchange = async |audience: &str| {
        let jf =
            w.command(Program::JFrogCli).env("JFROG_CLI_HOME_DIR", w.dir()).env("SSL_CERT_FILE", w.ca_file());
        let jf = jf.env("JFROG_CLI_REPORT_USAGE", "false").env("JFROG_CLI_AVOID_NEW_VERSION_WARNING", "true");
        let jf = jf.args(["exchange-oidc-token", "k8s", &pullers_token(&w, &shop, audience).await?]);
        // Outside CI it asks whether to save a configuration.
        jf.env("CI", "true").flag("url", jfrog.url()).flag("oidc-provider-type", "GenericOidc").output().await
    };

    let granted = exchange(integration.audience.as_deref().unwrap()).await?;
    let printed: Value = serde_json::from_str(&granted.stdout).context(granted.stderr)?;
    let login = Login::new(text(&printed["Username"]), text(&printed["AccessToken"]));
    ensure!(jfrog.registry.is_live(&login), "it read no log-in that works");
    let refused = exchange(Aws::AUDIENCE).await?;
    ensure!(refused.code != 0 && refused.stderr.contains("Forbidden"), "{}", refused.stderr);
    // This is why the recipe puts the audience among the mapping's claims.
    jfrog.integrate("k8s", Integration { audience: None, ..integration });
    ensure!(exchange(Aws::AUDIENCE).await?.code == 0);
    Ok(())
}

async fn the_vendors_clients_drive_the_doubles(w: World) -> Result<()> {
    let shop = w.namespace("shop").await?;
    let subject = w.identity(&shop, "puller", json!({})).await?;
    let Clouds { aws, google, azure, .. } = Clouds::start(&w, HOUR).await?;
    aws.trust(Aws::ROLE, &subject);
    google.trust(&subject);
    google.allow_impersonation(&subject);
    azure.trust(Azure::CLIENT, &subject);

    let token_for = async |audience: &str| pullers_token(&w, &shop, audience).await;
    let pool = format!("//iam.googleapis.com/{}", Google::PROVIDER);
    let given = json!({
        "aws": {
            "token": token_for(Aws::AUDIENCE).await?, "image": aws.registry().push("app").await?,
            "region": Aws::REGION, "role": Aws::ROLE, "key": aws.access_key(true),
        },
        "google": {
            "token": token_for(&pool).await?, "image": google.registry().push("app").await?,
            "audience": pool, "account": Google::ACCOUNT,
        },
        "azure": {
            "token": token_for(Azure::AUDIENCE).await?, "image": azure.registry().push("app").await?,
            "tenant": Azure::TENANT, "client": Azure::CLIENT, "secret": azure.client_secret(Azure::CLIENT),
        },
    });
    python(&w, "clients.py").arg("-v").stdin(given.to_string()).run().await?;
    ensure!([&aws.ecr, &google.sts, &azure.entra].iter().all(|server| !server.calls().is_empty()));
    Ok(())
}

async fn moto_accepts_our_signatures(w: World) -> Result<()> {
    let (shop, address, key_file) = (w.namespace("shop").await?, w.free_address()?, w.dir().join("key.json"));
    let moto = python(&w, "serve_moto.py").args([address.ip().to_string(), address.port().to_string()]);
    let moto = moto.arg(&key_file).spawn(w.dir().join("moto.log"))?;
    let key: Value = moto
        .until("moto is set up", async || Ok(serde_json::from_slice(&std::fs::read(&key_file)?)?))
        .await?;
    let url = format!("http://{address}");
    // moto cannot let the unsigned call to STS through unless it is told to skip one check.
    let _servers = [relay(&w, Aws::STS, &url, "1").await?, relay(&w, Aws::ECR, &url, "0").await?];

    // moto's passwords all expired in 2015, so this is as far as a granted request gets.
    let granted = async |resource: &Object| fails(resource, "LifetimeTooShort", &[]).await;
    w.secret_with(&shop, "aws", merged(key.clone(), json!({"AWS_SECRET_ACCESS_KEY": "mistyped"}))).await?;
    let changes = json!({"serviceAccountName": null, "roleArn": null, "accessKeySecretRef": {"name": "aws"}});
    let by_key = credential(&w, &shop, "key", json!({"source": example("ecr", changes)?})).await?;
    fails(&by_key, "IdentityRejected", &["SignatureDoesNotMatch"]).await?;
    w.secret_with(&shop, "aws", key).await?;
    granted(&by_key).await?;
    by_key.delete().await?;
    by_key.gone().await?;

    w.identity(&shop, "ecr-puller", json!({})).await?;
    granted(&credential(&w, &shop, "role", json!({"source": example("ecr", json!({}))?})).await?).await
}

/// Passes requests for `host` to moto unchanged, after telling it how many to leave `unchecked`.
async fn relay(w: &World, host: &str, moto: &str, unchecked: &'static str) -> Result<Server> {
    let (http, moto) = (w.http(), moto.to_owned());
    let forward = async move |headers: HeaderMap, body: Bytes| {
        http.post(format!("{moto}/moto-api/reset-auth")).body(unchecked).send().await.unwrap();
        let reply = http.post(moto).headers(headers).body(body).send().await.unwrap();
        (reply.status(), reply.bytes().await.unwrap())
    };
    Endpoint::named(w, host).await?.serve(Router::new().route("/", post(forward)))
}

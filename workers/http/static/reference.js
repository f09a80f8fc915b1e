// The API's reference. It takes the token that the console has in this tab, if any, which adds the team's own types.

async function show() {
  const { token } = sessionStorage;
  const own = token && (await fetch("openapi.json", { headers: { Authorization: `Bearer ${token}` } }));
  const reference = SwaggerUIBundle({
    ...(own?.ok ? { spec: await own.json() } : { url: "openapi.json" }),
    dom_id: "#reference",
    validatorUrl: null,
    onComplete: () => token && reference.preauthorizeApiKey("HTTPBearer", token),
  });
}

show();

// The API reference. With the console's token, if this tab has one, the schema includes the team's own event types.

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

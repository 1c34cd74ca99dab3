package main

import (
	"net/http"

	"github.com/payq/payq"
	"github.com/payq/payq/admin"
)

// adminTokenEnv holds the password of the admin pages. A flag would show it in the list of processes.
const adminTokenEnv = "CHECKOUT_ADMIN_TOKEN"

// withAdmin adds the admin pages of both queues to the API, unless the token is empty.
func withAdmin(api http.Handler, payments, captures *payq.Queue, token string) (http.Handler, error) {
	if token == "" {
		return api, nil
	}
	mux := http.NewServeMux()
	mux.Handle("/", api)
	mux.Handle("GET /admin/{$}", http.RedirectHandler("/admin/payments/", http.StatusSeeOther))
	for name, q := range map[string]*payq.Queue{"payments": payments, "captures": captures} {
		pages, err := admin.NewHandler(q, admin.Config{Name: name, Authorize: admin.Token(token), KeyLifetime: providerKeyLifetime})
		if err != nil {
			return nil, err
		}
		mux.Handle("/admin/"+name+"/", http.StripPrefix("/admin/"+name, pages))
	}
	return mux, nil
}

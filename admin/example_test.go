package admin_test

import (
	"context"
	"fmt"
	"log"
	"net/http"
	"net/http/httptest"

	"github.com/payq/payq"
	"github.com/payq/payq/admin"
)

func ExampleNewHandler() {
	q, err := payq.New(payq.Config{})
	if err != nil {
		log.Fatal(err)
	}
	defer func() { _ = q.Close() }()
	if err := q.Submit(context.Background(), payq.Payment{ID: "order-17", Amount: 4200, Currency: "EUR"}); err != nil {
		log.Fatal(err)
	}

	// A real service reads its secret from the environment, or writes an Authorize function of its own.
	pages, err := admin.NewHandler(q, admin.Config{Name: "checkout", Authorize: admin.Token("s3cret")})
	if err != nil {
		log.Fatal(err)
	}
	mux := http.NewServeMux()
	mux.Handle("/admin/", http.StripPrefix("/admin", pages))

	for _, token := range []string{"guess", "s3cret"} {
		r, w := httptest.NewRequest(http.MethodGet, "/admin/payment?id=order-17", nil), httptest.NewRecorder()
		r.Header.Set("Authorization", "Bearer "+token)
		mux.ServeHTTP(w, r)
		fmt.Println(token, w.Code)
	}
	// Output:
	// guess 401
	// s3cret 200
}
